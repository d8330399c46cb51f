import numpy as np
import pytest
from support.demo import TAINTED_MODEL_PATH, draw_scenes

from conceptrt.engine import Model
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.features.segmentation import segment_image


@pytest.fixture(scope="module")
def image():
    return Model(TAINTED_MODEL_PATH, device="cpu").decode_image(ImageRecord.from_source(draw_scenes(40)[0].pixels, 0))


def test_one_level_partitions_the_image(image):
    assert (sum(segment.to_mask().astype(int) for segment in segment_image(image, [15])) == 1).all()


def test_patch_is_the_masked_bounding_box(image):
    for segment in segment_image(image, [15]):
        rows, columns = np.nonzero(segment.to_mask())
        box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        expected = np.where(segment.to_mask()[..., None], image.pixels, 118)[box]
        assert np.array_equal(segment.render_patch(117.5, expected.shape[:2]), expected)


def test_duplicates_across_levels_are_dropped(image):
    masks = np.array([segment.to_mask().ravel() for segment in segment_image(image, [80, 15, 50])])
    intersections = masks.astype(int) @ masks.T
    jaccard = intersections / (intersections.diagonal() + intersections.diagonal()[:, None] - intersections)
    assert len(masks) > 80
    assert np.triu(jaccard, 1).max() <= 0.5
