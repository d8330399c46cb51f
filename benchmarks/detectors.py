"""The cost of a detector's audit, in the model's own passes and beside Xplique's CRAFT. Prints Markdown.

    pip install --no-deps --ignore-requires-python xplique onnx2torch
    python benchmarks/detectors.py DATA

The job is the class cat of YOLOX-nano, on 64 cats and 64 dogs. Xplique declares no support for this Python, and
needs an older TensorFlow, which is mocked here. So its own code fits and encodes the concepts, and torch computes their
default importance, gradient × input, in place of its TensorFlow wrapper. Both changes favor Xplique.
"""

import argparse
import shutil
import sys
import tempfile
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import COMMAND, print_header, print_row, run_function, run_process

IMAGES_PER_CLASS, CAT_INDEX = 64, 15
MOCKED_PACKAGES = "tensorflow", "tensorflow_probability", "keras", "deprecated", "einops"


class MockImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in MOCKED_PACKAGES else None

    def create_module(self, spec: ModuleSpec) -> Any:
        module = mock.MagicMock(__path__=[], __spec__=spec, __version__="2.20.0")
        for keras in (module, module.keras):  # its classes are used as base classes
            keras.Model = keras.Layer = keras.layers.Layer = type("Base", (), {})
        return module

    def exec_module(self, module: Any) -> None:
        pass


def count_passes(model_path: Path, image_directory: Path, truth: Path) -> tuple[float, int]:
    """Audit the cats, and return the number of images that the model ran on."""
    from conceptrt.engine import audit
    from conceptrt.engine.runtime.session import Session

    counts, execute = [], Session.execute

    def count_images(session: Session, feeds: dict[str, Any], outputs: Any) -> Any:
        counts.append(feeds["photos"].shape[0] if "photos" in session.input_names else 0)
        return execute(session, feeds, outputs)

    with mock.patch.object(Session, "execute", count_images):
        audit(model_path, image_directory, truth=truth, classes="cat")
    return 0, sum(counts)


def split_detector(model_path: Path, tensor_name: str) -> tuple[Any, Any]:
    """Return the detector's two halves as torch modules. The first of the tensors between them is `tensor_name`."""
    import onnx
    import onnx2torch

    model, downstream, crossing = onnx.shape_inference.infer_shapes(onnx.load(model_path)), {tensor_name}, [tensor_name]
    produced = {name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if downstream.intersection(node.input):
            crossing += [name for name in node.input if name in produced and name not in {*downstream, *crossing}]
            downstream.update(node.output)
    extractor = onnx.utils.Extractor(model)
    halves = ([model.graph.input[0].name], crossing), (crossing, [model.graph.output[0].name])
    return tuple(onnx2torch.convert(extractor.extract_model(*half)).eval().requires_grad_(False) for half in halves)


def run_xplique(model_path: Path, tensor_name: str, pixels: np.ndarray) -> tuple[None, np.ndarray]:
    """Return the importances of Xplique's 20 concepts for the cats in `pixels`, which are the model's inputs."""
    warnings.simplefilter("ignore")
    import torch

    trunk, head = split_detector(model_path, tensor_name)
    sys.meta_path.insert(0, MockImporter())
    from xplique.concepts.latent_extractor import LatentData
    from xplique.concepts.torch.holistic_craft import HolisticCraftTorch
    from xplique.concepts.torch.latent_extractor import TorchLatentExtractor

    class NeckData(LatentData):
        def __init__(self, inputs: torch.Tensor) -> None:
            self.tensors = list(trunk(inputs))

        def get_activations(self, as_numpy: bool = True, keep_gradients: bool = False) -> np.ndarray:
            return self.tensors[0].relu().permute(0, 2, 3, 1).numpy()  # its factorization needs non-negative values

        def set_activations(self, values: torch.Tensor) -> None:
            self.tensors[0] = values.permute(0, 3, 1, 2)

    extractor = TorchLatentExtractor(trunk, NeckData, lambda data: head(*data.tensors), batch_size=1, device="cpu")
    craft, inputs, importances = HolisticCraftTorch(extractor), torch.from_numpy(pixels).float(), []
    craft.fit(inputs, CAT_INDEX)
    for item in craft.encode(inputs):
        coefficients = torch.tensor(item.coeffs_u, requires_grad=True)
        rows = craft.decode(item.latent_data, coefficients)[0]
        (gradient,) = torch.autograd.grad((rows[:, 4] * rows[:, 5 + CAT_INDEX]).max(), coefficients)
        importances.append((gradient * coefficients).abs().mean(dim=(0, 1, 2)).detach())
    return None, np.mean(importances, axis=0)


def main() -> None:
    from conceptrt.engine import Model
    from conceptrt.engine.data.image_record import ImageRecord

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data_directory = parser.parse_args().data
    model = Model(model_path := data_directory / "onnx-tasks/yolox_nano.onnx")
    with tempfile.TemporaryDirectory() as directory:
        images, truth = Path(directory, "images"), data_directory / "pets/masks"
        for name in ("cat", "dog"):
            (images / name).mkdir(parents=True)
            for path in sorted((data_directory / "pets/images" / name).iterdir())[:IMAGES_PER_CLASS]:
                shutil.copy(path, images / name)
        cats = [model.decode_image(ImageRecord.from_source(path, 0)).pixels for path in (images / "cat").iterdir()]
        inputs = np.array(cats)[..., ::-1].transpose(0, 3, 1, 2).copy()
        command = COMMAND, "audit", model_path, images, "--class", "cat", "-o", Path(directory, "out")
        ours, ranking = run_process([*command, "--truth", truth]), run_process([*command, "--no-evidence"])
        peer = run_function("detectors.run_xplique", model_path, model.network.resolve_layer().tensor_name, inputs)
        pass_count = run_function("detectors.count_passes", model_path, images, truth).value
    print_header("YOLOX-nano, cat", "Seconds", "Xplique's time over it", "Peak GB")
    for name, row in (("`audit --truth`", ours), ("`audit --no-evidence`", ranking), ("Xplique", peer)):
        print_row(name, f"{row.seconds:.1f}", f"{peer.seconds / row.seconds:.2f} ×", f"{row.gigabytes:.2f}")
    print(f"\nThe audit ran the model on {pass_count - 2 * IMAGES_PER_CLASS} images beyond the pass over all images.")


if __name__ == "__main__":
    main()
