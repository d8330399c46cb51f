"""Small ONNX models written as text, and plain onnxruntime to run them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization

from conceptrt.export import load_network


def parse_model(text, opset=17, **weights):
    """Parse `text` in ONNX's textual syntax. A tuple in `weights` is the shape of a random initializer."""
    preamble = f'<ir_version: 10, opset_import: ["": {opset}, "com.example": 1]>\n'
    model = onnx.parser.parse_model(preamble + text)
    if not any(node.domain for node in model.graph.node):
        del model.opset_import[1]
    rng = np.random.default_rng(0)
    for name, data in weights.items():
        if isinstance(data, tuple):
            data = (rng.normal(size=data) / np.sqrt(np.prod(data[1:]))).astype(np.float32)
        data = np.asarray(data, np.float32 if isinstance(data, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def build_small_cnn(
    inputs="float[N,3,16,16] x",
    outputs="float[N,4] y",
    *,
    first="image = Identity(x)",
    middle="hidden = Identity(r1)",
    flatten="flat = Flatten(pooled)",
    last="y = Identity(scores)",
    classes=4,
    channel_count=3,
    opset=17,
    **weights,
):
    """Return two convolutions and a linear head with fixed weights. The string arguments replace nodes."""
    text = f"""cnn ({inputs}) => ({outputs}) {{
        {first}
        c1 = Conv<pads=[1,1,1,1]>(image, w1, b1)
        r1 = Relu(c1)
        {middle}
        c2 = Conv<pads=[1,1,1,1], strides=[2,2]>(hidden, w2, b2)
        r2 = Relu(c2)
        pooled = GlobalAveragePool(r2)
        {flatten}
        scores = Gemm<transB=1>(flat, w3, b3)
        {last}
    }}"""
    default_weights = {"w1": (8, channel_count, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,)}
    return parse_model(text, opset, **default_weights, w3=(classes, 8), b3=(classes,), **weights)


def save_model(model, directory, name="model.onnx"):
    onnx.save(model, directory / name)
    return directory / name


def load_test_network(model, directory, **options):
    return load_network(save_model(model, directory), cache_dir=None, **{"scale": "1/255", **options})


def open_session(model, weights=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    values = [ort.OrtValue.ortvalue_from_numpy(array) for array in (weights or {}).values()]
    if values:
        options.add_external_initializers(list(weights), values)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_network(network, outputs, images, target=None, **settings):
    """Run `network` on `images` and return `outputs` as a list. `settings` go to `Network.build_graph`."""
    graph = network.build_graph(outputs, pixel_dtype=images.dtype.name, **settings)
    inference_session = open_session(graph.proto, graph.weights)
    feeds = {"photos": images, "target": np.full(len(images), -1) if target is None else np.asarray(target)}
    return inference_session.run(outputs, {value.name: feeds[value.name] for value in inference_session.get_inputs()})


def make_random_images(count=3, size=(16, 16)):
    return np.random.default_rng(1).integers(0, 256, (count, *size, 3), np.uint8)


def to_channels_first(images):
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255))


def quantize_model(source, target, batches, **settings):
    """Quantize the file `source` to `target` with ONNX Runtime, calibrating on the feeds in `batches`."""

    class CalibrationReader(quantization.CalibrationDataReader):
        batch_iterator = iter(batches)

        def get_next(self):
            return next(self.batch_iterator, None)

    quantization.quantize_static(source, target, CalibrationReader(), **settings)
    return target
