"""Print the table of architectures in docs/models.md.

    python benchmarks/architectures.py [NAME...]

Each model is exported at full size. Its gradients, at the automatically chosen layer and at the input, are
compared with torch.autograd's. ACE and HINT then run on generated scenes, with the smallest settings.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image

from conceptrt.engine import ConceptrtError, Model, ace, hint
from conceptrt.engine.demos.scenes import draw_scenes
from conceptrt.export import export

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.architectures import compute_cosine, compute_torch_gradients, randomize_weights
from support.graphs import run_network

# timm's models have their pretrained weights, and torchvision's random ones.
MODELS = {
    "VGG16": "timm:vgg16.tv_in1k",
    "VGG19": "torchvision:vgg19",
    "VGG16-BN": "torchvision:vgg16_bn",
    "VGG19-BN": "torchvision:vgg19_bn",
    "ResNet-18": "timm:resnet18.a1_in1k",
    "ResNet-50": "timm:resnet50.tv_in1k",
    "Inception v3": "timm:inception_v3.tv_in1k",
    "DenseNet161": "torchvision:densenet161",
    "EfficientNet-B0": "timm:efficientnet_b0.ra_in1k",
    "ShuffleNet v2": "torchvision:shufflenet_v2_x1_0",
    "SqueezeNet 1.1": "torchvision:squeezenet1_1",
    "MobileNet v2": "torchvision:mobilenet_v2",
    "MobileNet v3": "timm:mobilenetv3_small_100.lamb_in1k",
    "ConvNeXt": "timm:convnext_atto.d2_in1k",
    "ViT": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "Swin": "torchvision:swin_t",
}
MINIMAL_SETTINGS = {"levels": [4], "clusters": 2, "examples": 5, "random_sets": 1, "null_draws": 19, "evidence": False}


def check_architecture(source: str, output_directory: Path) -> list[str]:
    """Export the model `source`, compare its gradients, run ACE and HINT, and return the table cells."""
    hub, name = source.split(":")
    torch.manual_seed(0)
    if hub == "timm":
        module, options = timm.create_model(name, pretrained=True).eval(), {}
    else:
        module, options = randomize_weights(torchvision.models.get_model(name), 224), {"scale": "1/255"}
    model = Model(export(module, output_directory / "model.onnx", **options).source, cache_dir=None)
    layer, preprocessing = model.network.resolve_layer(), model.preprocessing

    scenes = [scene for scene in draw_scenes(20) if scene.class_name in ("boat", "tree")]
    images = np.stack([Image.fromarray(scene.pixels).resize(preprocessing.size) for scene in scenes[::20]])
    inputs = (
        ((images * preprocessing.scale - preprocessing.mean) / preprocessing.std)
        .transpose(0, 3, 1, 2)
        .astype(np.float32)
    )
    outputs = ["logits", f"gradient:{layer.name}", "gradient:photos"]
    logits, layer_gradients, pixel_gradients = run_network(model.network, outputs, images)
    class_indices = logits.argmax(axis=1)
    _, _, expected_layer_gradients, expected_input_gradients = compute_torch_gradients(
        module, inputs, layer.name, class_indices
    )
    input_gradients = (pixel_gradients * preprocessing.std).transpose(0, 3, 1, 2)
    layer_cosine = compute_cosine(layer_gradients, expected_layer_gradients)
    input_cosine = compute_cosine(input_gradients, expected_input_gradients)

    # With random weights some logits are always zero, so select the two classes with the highest minimum.
    boat_index, tree_index = np.argsort(-logits.min(axis=0))[:2].tolist()
    labeled_images = [(scene.pixels, boat_index if scene.class_name == "boat" else tree_index) for scene in scenes]
    common_options = {"check_accuracy": False, "cache_dir": None}
    analyses = (
        lambda: ace(model, labeled_images, classes=[boat_index], settings=MINIMAL_SETTINGS, **common_options),
        lambda: hint(model, labeled_images, tolerance=0.5, **common_options),
    )
    outcomes = []
    for analysis in analyses:
        try:
            analysis()
            outcomes.append("runs")
        except ConceptrtError as error:
            outcomes.append(f"refused: {error}")
    return [
        f"`{name}`",
        "pretrained" if hub == "timm" else "random",
        f"`{layer.name}`",
        "×".join(map(str, (layer.channel_count, *layer.grid))),
        f"{layer_cosine:.4f}",
        f"{input_cosine:.4f}",
        *outcomes,
    ]


def main() -> None:
    columns = ["Architecture", "Exported model", "Weights", "Chosen layer", "Grid", "Cosine at layer"]
    columns += ["Cosine at input", "ACE", "HINT"]
    print("|", " | ".join(columns), "|\n|", " | ".join(["---"] * len(columns)), "|")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as output_directory:
            print("|", " | ".join([name, *check_architecture(MODELS[name], Path(output_directory))]), "|", flush=True)


if __name__ == "__main__":
    main()
