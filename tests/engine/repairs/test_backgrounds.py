"""The exchange of backgrounds, on flat colors with known masks."""

from types import SimpleNamespace

import numpy as np
import pytest

from conceptrt.engine.data.decoding import DecodedImage
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.features.whole_images import ImageFeatures
from conceptrt.engine.repairs.region_shortcuts import BackgroundShortcut
from conceptrt.engine.repairs.surroundings import BorderReader, SurroundingsProbe

BACKGROUND_COLORS, OBJECT_COLORS = np.uint8([[0, 200, 0], [0, 0, 200]]), np.uint8([[250, 0, 0], [250, 250, 250]])
# The pixels stand in for a feature map.
READER = BorderReader(
    SimpleNamespace(
        stream_features=lambda images: [ImageFeatures(None, {"input": image.pixels.T / 255}) for image in images]
    ),
    "input",
)


def draw_image(class_index, left):
    pixels = np.tile(BACKGROUND_COLORS[class_index], (64, 64, 1))
    pixels[20:44, left : left + 24] = OBJECT_COLORS[class_index]
    return DecodedImage(ImageRecord(pixels, "", class_index), pixels, (64, 64), (0, 0, 64, 64))


def make_selection(class_index, names):
    def compute_masks(images):
        return [(image.pixels == BACKGROUND_COLORS[class_index]).all(axis=2) for image in images]

    fields = {"is_significant": True, "is_on_object": False, "compute_surroundings": compute_masks}
    return SimpleNamespace(
        class_index=class_index, concepts=names, names=names, compute_present_masks=compute_masks, **fields
    )


@pytest.mark.parametrize(
    ("names_by_class", "lefts"),
    [([["grass"], ["water"]], (4, 36)), ([["grass"], []], (4, 36)), ([["grass"]], (20, 20))],
    ids=["both named", "one named", "one audited"],
)
def test_counterfactual_shows_own_object_alone_on_other_background(names_by_class, lefts):
    images = [draw_image(*item) for item in enumerate(lefts)]
    shortcut = BackgroundShortcut(None, [make_selection(*item) for item in enumerate(names_by_class)], READER)
    shortcut.fit(images)
    partners = shortcut.sample_partners(images, images, np.random.default_rng(0))
    for index, (image, partner) in enumerate(zip(images, partners, strict=True)):
        outside = np.ones((64, 64), bool)
        outside[18:46, lefts[index] - 2 : lefts[index] + 26] = False
        for edited in (
            shortcut.make_training_counterfactual(image, partner, 0),
            shortcut.make_validation_counterfactual(image, partner),
        ):
            assert (edited[32, lefts[index] + 12] == OBJECT_COLORS[index]).all()
            assert np.abs(edited[outside].astype(int) - BACKGROUND_COLORS[1 - index]).max() < 30


@pytest.mark.parametrize("conflict_count", [0, 5, 25])
def test_probe_finds_images_with_surroundings_of_other_class(conflict_count):
    rng, in_class = np.random.default_rng(conflict_count), np.arange(200) < 100
    has_surroundings = in_class ^ (np.arange(200) % 100 < conflict_count)
    borders = rng.normal(size=(200, 256)) + np.outer(has_surroundings, rng.normal(0, 0.7, 256))
    assert np.array_equal(SurroundingsProbe.fit(borders, in_class).compute_margins(borders) > 0, has_surroundings)
