import numpy as np
import pytest
from support.demo import TAINTED_MODEL_PATH, compute_watermark_overlap, draw_scenes, to_labeled_pairs
from support.graphs import (
    build_small_cnn,
    load_test_network,
    make_random_images,
    quantize_model,
    save_model,
    to_channels_first,
)
from support.runs import SMALL_SETTINGS, dump_findings

from conceptrt.engine import Model, ModelError, ace, explain, tcav
from conceptrt.engine.runtime import quantization
from conceptrt.engine.runtime.device import Device
from conceptrt.engine.runtime.quantization import open_quantized_batchers
from conceptrt.export.passes import int8

SETTINGS = SMALL_SETTINGS | {"clusters": 12}
OUTPUTS = ["activation:relu_2", "mean:relu_2"]


@pytest.fixture(scope="module")
def scenes():
    return [scene for scene in draw_scenes(40) if scene.class_name in ("boat", "car")]


@pytest.fixture
def no_size_threshold(monkeypatch):
    """Removes the minimum model size at which `auto` considers int8."""
    monkeypatch.setattr(int8, "_MIN_MAC_COUNT", 0)


def load_demo_model(precision="auto"):
    return Model(TAINTED_MODEL_PATH, device="cpu", precision=precision)


def open_int8_batchers(model, calibration_images, probe_groups=(), layer="relu_2"):
    return open_quantized_batchers(
        model, model.precision, model.network.resolve_layer(layer), calibration_images, probe_groups
    )


def get_effects(result):
    """Return the TCAV effects by class and concept name."""
    rows = [sorted(class_result.concepts, key=lambda concept: concept.name) for class_result in result.tcav.classes]
    return np.array([[concept.effect for concept in row] for row in rows])


def stream_outputs(batcher, images):
    return [outputs for _, outputs in batcher.stream_outputs(images, np.asarray, lambda _: -1, "uint8")]


def build_small_model(directory, precision="auto", **parts):
    return Model(save_model(build_small_cnn(**parts), directory), device="cpu", precision=precision, scale="1/255")


def test_int8_finds_the_watermark_and_is_recorded(scenes):
    result = ace(load_demo_model("int8"), to_labeled_pairs(scenes), classes="boat", settings=SETTINGS)
    assert (result.provenance.precision, result.provenance.settings["precisions"]) == ("int8", {"block2": "int8"})
    assert compute_watermark_overlap(result, result.ace.classes[0].concepts[0], scenes) > 0.2


def test_tiny_model_stays_in_fp32(scenes):
    result = ace(load_demo_model(), to_labeled_pairs(scenes), evidence=False, settings=SMALL_SETTINGS)
    assert result.provenance.precision == "fp32"


def test_int8_effects_are_close_to_fp32(scenes, no_size_threshold):
    marked = draw_scenes(20, watermarked_classes=("tree",), seed=7)
    concepts = {
        name: [scene.pixels for scene in marked if scene.class_name == name] for name in ("tree", "car", "flower")
    }
    int8_result, fp32_result = (
        tcav(load_demo_model(name), to_labeled_pairs(scenes), concepts, settings={"examples": 20})
        for name in ("auto", "fp32")
    )
    assert (int8_result.provenance.precision, fp32_result.provenance.precision) == ("int8", "fp32")
    actual, expected = map(get_effects, (int8_result, fp32_result))
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


def test_int8_class_is_independent_of_other_classes_order_and_checkpoints(scenes, no_size_threshold, tmp_path):
    joint_result = ace(load_demo_model(), to_labeled_pairs(scenes), settings=SMALL_SETTINGS)
    single_result = ace(
        load_demo_model(), to_labeled_pairs(scenes)[::-1], classes="car", settings=SMALL_SETTINGS, cache_dir=tmp_path
    )
    assert single_result.provenance.precision == "int8"
    assert dump_findings(single_result)["ace"]["classes"][0] in dump_findings(joint_result)["ace"]["classes"]
    resumed = ace(load_demo_model(), to_labeled_pairs(scenes), settings=SMALL_SETTINGS, cache_dir=tmp_path)
    assert (dump_findings(resumed), resumed.provenance.precision) == (dump_findings(joint_result), "int8")


def test_int8_checkpoint_is_not_reused_for_fp32(scenes, no_size_threshold, tmp_path):
    options = {"classes": "car", "settings": SMALL_SETTINGS, "evidence": False}
    ace(load_demo_model(), to_labeled_pairs(scenes), cache_dir=tmp_path, **options)
    resumed = ace(load_demo_model("fp32"), to_labeled_pairs(scenes), cache_dir=tmp_path, **options)
    assert dump_findings(resumed) == dump_findings(ace(load_demo_model("fp32"), to_labeled_pairs(scenes), **options))


@pytest.mark.parametrize("name", ["int8", "fp32"])
def test_explain_uses_the_run_precision_for_any_batch(scenes, no_size_threshold, name):
    run = ace(load_demo_model(name), to_labeled_pairs(scenes), classes="boat", evidence=False, settings=SMALL_SETTINGS)
    single, batched = (explain(run, [scene.pixels for scene in scenes[:count]], device="cpu") for count in (1, 5))
    assert single.provenance.precision == name
    assert [concept.area for concept in single.explanations[0].concepts] == [
        concept.area for concept in batched.explanations[0].concepts
    ]


@pytest.fixture
def inaccurate_int8(no_size_threshold, monkeypatch):
    """Limits int8 weights to -1, 0 and 1."""
    monkeypatch.setattr(quantization, "get_max_int8_weight", lambda: 1)


def test_auto_falls_back_to_fp32_if_int8_is_inaccurate(scenes, inaccurate_int8):
    options = {"classes": "car", "settings": SMALL_SETTINGS, "evidence": False}
    result = ace(load_demo_model(), to_labeled_pairs(scenes), **options)
    assert result.provenance.precision == "fp32"
    assert dump_findings(result) == dump_findings(ace(load_demo_model("fp32"), to_labeled_pairs(scenes), **options))


def test_explicit_int8_raises_if_it_is_inaccurate(scenes, inaccurate_int8):
    with pytest.raises(ModelError, match="In int8"):
        ace(load_demo_model("int8"), to_labeled_pairs(scenes), classes="car", settings=SMALL_SETTINGS, evidence=False)


def test_bright_marker_outside_calibration_range_is_not_clipped(tmp_path, no_size_threshold):
    dark, model = make_random_images(32) // 4, build_small_model(tmp_path)
    marked = dark[:2].copy()
    marked[:, 2:14, 2:14] = 255
    pooled = stream_outputs(open_int8_batchers(model, dark).pooled, marked)
    expected = model.activations(marked, "relu_2").mean(axis=(2, 3))
    np.testing.assert_allclose([outputs[OUTPUTS[1]] for outputs in pooled], expected, atol=0.1 * expected.max())


def test_inaccurate_probe_group_selects_fp32(tmp_path, no_size_threshold):
    # A high-pass filter: the calibration images have low contrast, and the concept's images high contrast.
    edges = np.tile(np.float32([[1, -2, 1], [-2, 4, -2], [1, -2, 1]]), (3, 3, 1, 1))
    model = build_small_model(tmp_path, first="image = Conv<pads=[0,0,0,0]>(x, edges)", edges=edges)
    low_contrast, high_contrast = make_random_images(32) // 8, make_random_images(3)
    assert open_int8_batchers(model, low_contrast, [low_contrast[:3]]) is not None
    assert open_int8_batchers(model, low_contrast, [low_contrast[:3], high_contrast]) is None


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, True),
        ({"middle": "hidden = Add(r1, c1)"}, True),
        ({"middle": "gate = Sigmoid(r1)  hidden = Mul(gate, r1)"}, False),
        ({"middle": "hidden = Conv<group=8>(r1, depthwise)", "depthwise": (8, 1, 3, 3)}, False),
    ],
)
def test_auto_considers_only_integer_friendly_networks(parts, expected, tmp_path, no_size_threshold):
    assert (
        int8.benefits_from_int8(load_test_network(build_small_cnn(**parts), tmp_path).build_model(OUTPUTS)) == expected
    )


def test_auto_reads_no_calibration_images_on_a_gpu(tmp_path, no_size_threshold):
    gpu_model = build_small_model(tmp_path)
    gpu_model.device = Device(0)
    assert open_int8_batchers(gpu_model, iter(pytest.fail, None), []) is None


@pytest.mark.parametrize("use_cpu_limit", [True, False])
@pytest.mark.parametrize(
    "middle",
    [
        "t = Tanh(r1)  hidden = MaxPool<kernel_shape=[2,2]>(t)",  # no quantized input to take a scale from
        "hidden = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(r1)",
        "hidden = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(r1)",
        "hidden = AveragePool<kernel_shape=[3,2], strides=[2,2]>(r1)",
        "hidden = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(r1)",
    ],
)
def test_uint8_codes_are_affine_in_the_activations(tmp_path, monkeypatch, use_cpu_limit, middle):
    max_weight = quantization.get_max_int8_weight() if use_cpu_limit else 63
    monkeypatch.setattr(quantization, "get_max_int8_weight", lambda: max_weight)
    model = build_small_model(tmp_path, "int8", middle=middle)
    images = make_random_images(32)
    batchers = open_int8_batchers(model, images, [])
    codes = np.array([outputs[OUTPUTS[0]] for outputs in stream_outputs(batchers.full, images)])
    assert codes.dtype == batchers.dtype == "uint8"
    assert np.corrcoef(codes.ravel(), model.activations(images, "relu_2").ravel())[0, 1] > 0.999


def test_prequantized_model_is_used_unchanged(tmp_path, no_size_threshold):
    feeds = [{"x": to_channels_first(make_random_images())}]
    file = quantize_model(save_model(build_small_cnn(), tmp_path), tmp_path / "int8.onnx", feeds)
    auto_model, int8_model = (Model(file, device="cpu", precision=name, scale="1/255") for name in ("auto", "int8"))
    images = make_random_images(32)
    assert open_int8_batchers(auto_model, images, layer=None) is None
    (outputs,) = stream_outputs(open_int8_batchers(int8_model, images, layer=None).full, images[:1])
    actual = outputs[f"activation:{auto_model.network.resolve_layer().name}"]
    np.testing.assert_allclose(actual, auto_model.activations(images[:1])[0], atol=1e-6)


def test_weight_rounding_preserves_kernel_sums():
    weights = np.random.default_rng(0).uniform(-100, 100, (5, 4, 3, 3))
    rounded = int8._round_weights(weights, 127)
    assert np.abs(rounded - weights).max() <= 1
    assert np.abs((rounded - weights).sum(axis=(2, 3))).max() <= 0.5
