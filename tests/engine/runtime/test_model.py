import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support.demo import TAINTED_MODEL_PATH
from torch import nn

from conceptrt.engine import InputError, Model
from conceptrt.engine.runtime.device import count_cuda_devices

IMAGES = np.random.default_rng(0).integers(0, 256, (21, 32, 32, 3), np.uint8)
MEAN, STD = np.float32([0.4, 0.5, 0.6]), np.float32([0.2, 0.3, 0.25])
requires_gpu = pytest.mark.skipif(not count_cuda_devices(), reason="needs a GPU")


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    tail = nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 13 * 13, 2)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), *tail).eval()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=requires_gpu)])
def model(module, request):
    options = {"scale": "1/255", "mean": MEAN.tolist(), "std": STD.tolist(), "size": 32, "labels": ["cat", "dog"]}
    return Model(module, device=request.param, precision="fp32", cache_dir=None, **options)


def assert_close(actual, expected, model):
    scale = float(expected.detach().abs().max())
    np.testing.assert_allclose(actual, expected.detach(), atol=scale * (2e-4 if model.device.is_cuda else 1e-5))


def compute_hidden(module):
    return module[:2](torch.tensor((IMAGES / np.float32(255) - MEAN) / STD).permute(0, 3, 1, 2))


def test_logits_match_torch(model, module):
    assert_close(model.predict(IMAGES), module[2:](compute_hidden(module)), model)


def test_activations_match_torch(model, module):
    assert_close(model.activations(IMAGES, "1"), compute_hidden(module), model)


def test_gradients_match_torch(model, module):
    hidden = compute_hidden(module)
    logits, alternating = module[2:](hidden), np.arange(21) % 2
    for target, class_indices in ((None, logits.argmax(dim=1)), ("dog", [1] * 21), (alternating, alternating)):
        (gradient,) = torch.autograd.grad(logits[range(21), class_indices].sum(), hidden, retain_graph=True)
        assert_close(model.gradients(IMAGES, "1", target), gradient, model)


def test_binary_softmax_gradient_is_the_margin_gradient(model):
    ((_, outputs),) = model.stream_outputs(IMAGES[:1], ["gradient:1"], get_target=lambda _: 1, use_target_seed=True)
    cat, dog = model.gradients(IMAGES[[0, 0]], "1", [0, 1])
    np.testing.assert_allclose(outputs["gradient:1"], dog - cat, atol=1e-4)


def test_binary_softmax_logit_is_the_margin(model):
    assert model.get_target(1).compute_logit(np.array([2.0, 5.0])) == 3


def test_all_image_types_are_accepted_singly_or_in_an_iterable(model, tmp_path):
    Image.fromarray(IMAGES[0]).save(file := tmp_path / "image.png")
    sources = [file, str(file), file.read_bytes(), Image.open(io.BytesIO(file.read_bytes())), IMAGES[0]]
    logits = np.vstack([model.predict(iter(sources)), *map(model.predict, sources)])
    np.testing.assert_allclose(logits, model.predict(IMAGES[[0] * 10]), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_preprocessed_batch_matches_list_of_images(mock_gpu, device):
    model = Model(TAINTED_MODEL_PATH, device=device)
    batch = np.random.default_rng(0).integers(0, 256, (37, *model.preprocessing.size, 3), np.uint8)[::-1]
    targets = np.arange(37) % 4
    assert np.array_equal(model.gradients(batch, None, targets), model.gradients(list(batch), None, targets))


def test_model_is_thread_safe(model):
    calls = [model.predict, *(lambda images, name=name: model.activations(images, name) for name in "0123")] * 3
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda call: call(IMAGES), calls))
    assert all(np.array_equal(result, call(IMAGES)) for result, call in zip(results, calls, strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict([]), "No images"),
        (lambda model: model.predict(None), "is a NoneType"),
        (lambda model: model.predict([IMAGES[0], b"text"]), "Can't read (photo|image) 1"),
        (lambda model: model.gradients(IMAGES, "1", [0, 1]), "2 targets for 21 images"),
        (lambda model: model.gradients(IMAGES, "1", 2), "no class 2"),
    ],
)
def test_invalid_call_raises(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
