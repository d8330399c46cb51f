"""The rules that withhold doubtful words, on embeddings with known z-scores."""

import numpy as np
import pytest
from scipy import stats

from conceptrt.engine.naming.text_similarity import TextScorer

VOCABULARY, WIDTH = ["brass", "fish"], 64


class AxisEncoder:
    """Embeds each word of `VOCABULARY` on an axis of its own, and other texts as 1 or -1 on the last axis.

    The z-score of a word is thus its coordinate over the last one.
    """

    def embed_texts(self, texts):
        embeddings = np.zeros((len(texts), WIDTH))
        for row, text in enumerate(texts):
            if (word := text.removeprefix("a photo of ").rstrip(".")) in VOCABULARY and len(texts) < 10:
                embeddings[row, VOCABULARY.index(word)] = 1
            else:
                embeddings[row, -1] = (-1) ** row
        return embeddings

    def get_or_compute_embeddings(self, images, _):
        return np.zeros((len(images), WIDTH))


def make_embedding(brass, fish):
    return np.array([[brass, fish, *[0] * (WIDTH - 3), 1.0]])


@pytest.mark.parametrize(
    ("close_up", "context", "expected"),
    [
        ((3.8, 0), (1.7, 5), []),
        ((3.8, 3.2), (1.7, 5), ["fish"]),
        ((3.8, 3.2), (3, 5), ["brass", "fish"]),
        ((4.5, 0), (0, 5), ["brass"]),
    ],
)
def test_word_needs_context_unless_sure(close_up, context, expected):
    word_lists = TextScorer(AxisEncoder()).select_words(make_embedding(*close_up), make_embedding(*context), VOCABULARY)
    assert word_lists == [expected]


def test_background_needs_less_without_context():
    close_ups, contexts = (np.repeat(make_embedding(*scores), 2, axis=0) for scores in ((3.8, 0), (0, 5)))
    assert TextScorer(AxisEncoder()).select_words(close_ups, contexts, VOCABULARY, [1]) == [[], ["brass"]]


def draw_embeddings(rng, count, brass=0, fish=0):
    return rng.normal(0, 0.05, (count, WIDTH)) + make_embedding(brass, fish)


def test_contrast_statistic_is_welchs_t():
    rng = np.random.default_rng(0)
    inside, outside = draw_embeddings(rng, 7, brass=0.1), draw_embeddings(rng, 12)
    _, t_statistics = TextScorer(AxisEncoder()).compute_contrasts(inside, outside, VOCABULARY)
    expected = stats.ttest_ind(inside[:, :2], outside[:, :2], equal_var=False).statistic
    assert t_statistics == pytest.approx(expected, abs=0.05)


def test_contrast_words_leave_out_what_both_sides_show():
    rng = np.random.default_rng(0)
    sides = draw_embeddings(rng, 12, fish=5), draw_embeddings(rng, 12, brass=1, fish=5)
    assert TextScorer(AxisEncoder()).select_contrast_words(*sides, VOCABULARY) == ([], ["brass"])


def test_one_outlier_gives_no_contrast_word():
    rng = np.random.default_rng(0)
    inside, outside = draw_embeddings(rng, 12), draw_embeddings(rng, 12)
    inside[0, 0] = 50
    assert TextScorer(AxisEncoder()).select_contrast_words(inside, outside, VOCABULARY) == ([], [])
