"""torchvision's and Hugging Face's detectors, and other torch modules, against their own outputs."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.task_models import draw_scene
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from conceptrt.engine import Model, ModelError
from conceptrt.export.tasks.torch_modules import adapt_module

IMAGE = draw_scene([(0, 5, 10), (2, 30, 28)], (64, 64), side=24)


class Backbone(nn.Sequential):
    out_channels = 32

    def __init__(self):
        super().__init__(nn.Conv2d(3, 32, 8, stride=8), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))

    def forward(self, images):
        return {"0": super().forward(images)}


def build_torchvision_detector(name):
    torch.manual_seed(0)
    anchors = AnchorGenerator(((8,),), ((1.0,) if name == "FCOS" else (0.5, 2.0),))
    settings = {"score_thresh": 0.0, "detections_per_img": 10}
    if name == "SSD":
        backbone = Backbone()
        backbone.out_channels = [32]
        module = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]], scales=[0.1, 0.2]), (64, 64), 4, **settings)
    else:
        module = getattr(detection, name)(Backbone(), 3, min_size=64, anchor_generator=anchors, **settings)
    for parameter in module.head.parameters():
        nn.init.normal_(parameter, std=0.05)
    return module.eval()


@pytest.mark.parametrize("name", ["RetinaNet", "FCOS", "SSD"])
def test_adapter_outputs_the_modules_best_detection(name):
    module, pixels = build_torchvision_detector(name), torch.tensor(IMAGE).permute(2, 0, 1) / 255
    adapter, options, _ = adapt_module(module, {}, {})
    with torch.no_grad():
        (expected,), outputs = module([pixels]), adapter(module.transform.normalize(pixels)[None])
    anchor, class_index = np.unravel_index(outputs["scores"].argmax(), outputs["scores"].shape[1:])
    assert options["labels"][class_index] == str(expected["labels"][0].item())
    torch.testing.assert_close(outputs["scores"].max(), expected["scores"][0])
    torch.testing.assert_close(outputs["boxes"][0, anchor].clip(0, 64), expected["boxes"][0])


def test_torchvision_detector_gives_its_own_detections():
    module = build_torchvision_detector("SSD")
    with torch.no_grad():
        (expected,) = module([torch.tensor(IMAGE).permute(2, 0, 1) / 255])
    model = Model(module, device="cpu")
    (detections,) = model.detect(IMAGE, min_score=0, max_count=10)
    assert model.network.resolve_layer().name.startswith("backbone")
    np.testing.assert_allclose(detections.scores, expected["scores"], atol=1e-5)
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=1e-3)
    assert [int(model.network.labels[index]) for index in detections.class_indices] == expected["labels"].tolist()


def test_two_stage_detector_is_refused():
    module = detection.FasterRCNN(Backbone(), 2, rpn_anchor_generator=AnchorGenerator(((8,),), ((1.0,),)))
    with pytest.raises(ModelError, match="two-stage"):
        Model(module, device="cpu")


def test_regression_module_keeps_its_final_sigmoid():
    module = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.Flatten(), nn.Linear(256, 1), nn.Sigmoid())
    model = Model(module, device="cpu", task="regression", scale="1/255", size=64)
    expected = module(torch.tensor(IMAGE).permute(2, 0, 1)[None] / 255).detach()
    np.testing.assert_allclose(model.predict(IMAGE), expected, atol=1e-5)


@pytest.mark.real
def test_detr_gives_the_detections_of_transformers(data, tmp_path):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    name = "facebook/detr-resnet-50"
    image = Image.open(min((data / "pets" / "images" / "cat").iterdir())).convert("RGB").resize((384, 384))
    processor, module = AutoImageProcessor.from_pretrained(name), AutoModelForObjectDetection.from_pretrained(name)
    with torch.no_grad():
        outputs = module(**processor(images=image, do_resize=False, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [(384, 384)])
    model = Model(f"hf:{name}", device="cpu", size=384, cache_dir=tmp_path)
    (detections,) = model.detect(image, min_score=0.5)
    order, layer = expected["scores"].argsort(descending=True), model.network.resolve_layer()
    labels = [model.network.labels[index] for index in detections.class_indices]
    assert labels == [module.config.id2label[index] for index in expected["labels"][order].tolist()] != []
    np.testing.assert_allclose(detections.scores, expected["scores"][order], atol=1e-3)
    np.testing.assert_allclose(detections.boxes, expected["boxes"][order].clip(0, 384), atol=0.5)
    assert (layer.grid, model.check_gradient(layer).outcome) == ((24, 24), "passed")
    (block,) = model.network.trace_class_rows([cat_index := model.classes.resolve_index("cat")])
    assert (block.rows.tolist(), block.anchors.tolist()) == ([module.config.label2id["cat"]], list(range(100)))
    assert (block.class_indices.tolist(), block.gains.tolist()) == ([cat_index], pytest.approx([1]))
