import numpy as np

from conceptrt.engine.concepts.extractor import TrainingData
from conceptrt.engine.concepts.regions import RegionExtractor
from conceptrt.engine.results.settings import DiscoverySettings

SIDE, CHANNEL_COUNT = 8, 16


def draw_feature_maps(rng, count, marked_count=0):
    """The top half has channel 0 and the bottom half channel 1. A mark adds channel 2 at one position of the top."""
    maps = rng.normal(0, 0.1, (count, CHANNEL_COUNT, SIDE, SIDE)).astype(np.float32)
    maps[:, 0, : SIDE // 2] += 3
    maps[:, 1, SIDE // 2 :] += 3
    maps[:marked_count, 2, 1, 1] += 2
    return list(maps)


def fit_extractor(maps, mark_locators=()):
    extractor = RegionExtractor(DiscoverySettings(clusters=2))
    extractor.mark_locators = mark_locators
    return extractor.fit(TrainingData(maps), np.random.default_rng(0))


def assign_concepts(extractor, feature_map):
    return extractor.concept_indices[extractor.transform(feature_map).argmax(axis=0)]


def test_located_mark_gets_a_concept_that_nothing_else_has():
    maps = draw_feature_maps(np.random.default_rng(0), 20, marked_count=2)
    (unseen,) = draw_feature_maps(np.random.default_rng(1), 1, marked_count=1)
    merged, isolated = (
        assign_concepts(fit_extractor(maps, locators), unseen) for locators in ([], [lambda features: features[2] > 1])
    )
    assert np.count_nonzero(merged == merged[1, 1]) > 1
    assert np.count_nonzero(isolated == isolated[1, 1]) == 1


def test_refit_keeps_the_concepts_and_takes_the_other_images_means():
    extractor = fit_extractor(draw_feature_maps(np.random.default_rng(0), 10))
    others = draw_feature_maps(np.random.default_rng(1), 10)
    refitted = extractor.refit(others)
    np.testing.assert_array_equal(assign_concepts(refitted, others[0]), assign_concepts(extractor, others[0]))
    fits = [np.mean([item.transform(features).max(axis=0) for features in others]) for item in (extractor, refitted)]
    assert fits[1] > fits[0]
