import numpy as np
import pytest

from conceptrt.engine.attribution.background import compute_object_overlaps
from conceptrt.engine.results.concepts import Concept


def test_concept_that_outlines_a_tiny_object_is_on_it():
    is_object, is_outline = np.zeros((2, 100, 100), bool)
    is_object[50:54, 50:54], is_outline[40:60, 40:60] = True, True
    outline, rest, empty = compute_object_overlaps(
        [np.array([is_outline, ~is_outline, ~is_object & is_object])], [is_object]
    )
    assert (outline, rest, empty) == (pytest.approx((16 / 400, 25, 1)), (0, 0, 0), None)
    concepts = (Concept(name="a", significant=True, size=1, **overlap._asdict()) for overlap in (outline, rest))
    assert [concept.location for concept in concepts] == ["object", "surroundings"]
