"""`audit` on SqueezeNet and ImageNet images."""

import numpy as np
import pytest
from PIL import Image

from conceptrt.engine import Model, audit

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def model(data):
    return Model(data / "onnx/SqueezeNet_fp16.onnx", scale=1, mean="104,117,123", channels="bgr", labels="imagenet")


@pytest.mark.parametrize("method", ["regions", "ace"])
def test_unrelated_images_have_no_significant_concept(data, model, method):
    paths = sorted(data.glob("imagenet-1k/*/*"))
    settings = {"evidence_photos": 4, "levels": [15, 50], "random_sets": 4}
    options = {"method": method, "random": paths[7::15], "check_accuracy": False, "settings": settings}
    (zebra,) = audit(model, {"zebra": paths[::15]}, **options).ace.classes
    assert len(zebra.concepts) >= 3
    assert not any(concept.significant for concept in zebra.concepts)
    assert "doesn't clearly favour" in zebra.inconclusive


def load_with_banner(path, size):
    """Return the image at `path` with the same stripes of color over its top third."""
    pixels = np.array(Image.open(path).convert("RGB").resize(size[::-1]))
    pixels[: size[0] // 3] = np.where(np.arange(size[1])[:, None] % 24 < 12, (230, 40, 160), (250, 220, 30))
    return pixels


def test_banner_on_all_classes_gets_a_negative_verdict(data, model):
    """Pasting a region that the baseline image has too changes nothing, so its true share is 0."""
    zebra_paths, other_paths = sorted(data.glob("classes/n02391049/*")), sorted(data.glob("imagenet-1k/*/*"))[7::15]
    size = model.preprocessing.size
    zebras, others = ([load_with_banner(path, size) for path in paths] for paths in (zebra_paths[:70], other_paths))
    result = audit(model, {"zebra": zebras}, random=others, check_accuracy=False, tolerance=0.5)
    zebra = result.classes["zebra"]
    banner_rank = np.bincount(result.arrays[zebra.regions][:, : size[0] // 3].ravel()).argmax()
    banner = zebra.concepts[banner_rank]
    assert zebra.inconclusive is None
    assert zebra.concepts[0].significant is True
    assert banner.area > 0.1
    assert banner.significant is False
    assert -0.05 < banner.share_low < banner.share_high < 0.05


def test_top_zebra_concept_has_a_large_share_and_a_small_area(data, model):
    top_concept = audit(model, data / "classes", classes="zebra").ace.classes[0].concepts[0]
    assert top_concept.significant
    assert top_concept.share > 0.5 > top_concept.area
