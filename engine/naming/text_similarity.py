"""Text similarity scores for image embeddings, on one scale for every vocabulary and encoder."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from .encoder import Encoder
from .vocabulary import load_general_words

_PROMPT_TEMPLATE = "a photo of {}."
_REFERENCE_WORD_STRIDE = 8  # every nth general word is a reference word
_MAX_WORDS = 3
MIN_WORD_Z_SCORE = 2.9  # words that score lower are not suggested
# A close-up of one thing often resembles another, as a fish's flank does brass. Unless a word is this sure, the
# wider crops must suggest it too.
_SURE_Z_SCORE, _MIN_CONTEXT_Z_SCORE = 4.0, 2.5
_SURE_BACKGROUND_Z_SCORE = 3.6  # lower, since the object in the wider crops keeps them from confirming a background
_MIN_CONTRAST_IMAGE_COUNT = 4  # on each side
_MIN_CONTRAST_Z_SCORE, _MIN_CONTRAST_T_STATISTIC = 2.9, 5.0
_NOISE_IMAGE_COUNT, _NOISE_IMAGE_SIZE, _NOISE_WEIGHT = 32, 64, 0.4


class TextScorer:
    """Scores texts against image embeddings, each the mean embedding of several crops.

    Any small crop resembles "blur" and "dust", so a fraction of the mean embedding of noise images is
    subtracted. A text's similarity is then a z-score relative to the similarities of general words to the
    same embedding.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._prompt_embeddings: dict[tuple[str, ...], np.ndarray] = {}

    def compute_similarities(self, embeddings: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """Return the similarity z-scores of `texts` to `embeddings`, shape (embedding_count, text_count)."""
        return self._compute_z_scores(embeddings - _NOISE_WEIGHT * self._noise_embedding, texts)

    def select_words(
        self,
        embeddings: np.ndarray,
        contexts: np.ndarray,
        vocabulary: Sequence[str],
        background_rows: Sequence[int] = (),
        confirmed_words: Sequence[Sequence[str]] = (),
    ) -> list[list[str]]:
        """Return the top words of `vocabulary` for each of `embeddings`, without the doubtful ones.

        `contexts` holds the embedding of wider crops for each row. A row of zeros in either array suggests no word.
        `background_rows` are those whose wider crops mostly show something else: surroundings and small marks.
        `confirmed_words` holds for each row the words that need no context.
        """
        vectors = np.vstack([embeddings, contexts])
        all_scores = np.where(vectors.any(axis=1, keepdims=True), self.compute_similarities(vectors, vocabulary), 0)
        scores, context_scores = np.vsplit(all_scores, 2)
        has_context = context_scores >= _MIN_CONTEXT_Z_SCORE
        for row, words in enumerate(confirmed_words):
            has_context[row] |= np.isin(vocabulary, words)
        is_confirmed = (scores >= MIN_WORD_Z_SCORE) & has_context
        is_background = np.isin(np.arange(len(scores)), background_rows)[:, None]
        is_sure = is_confirmed | (scores >= np.where(is_background, _SURE_BACKGROUND_Z_SCORE, _SURE_Z_SCORE))
        return [_select_top_words(vocabulary, *row) for row in zip(scores, is_sure, strict=True)]

    def compute_contrasts(
        self, inside: np.ndarray, outside: np.ndarray, texts: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how much better each of `texts` describes the image embeddings `inside` than those `outside`.

        The first array holds the z-scores for the difference of their means. The second holds Welch's t over
        the images, which is 0 if a side has too few. Both are negative for a text that fits `outside` better.
        """
        if min(len(inside), len(outside)) < _MIN_CONTRAST_IMAGE_COUNT:
            return np.zeros(len(texts)), np.zeros(len(texts))
        difference = inside.mean(axis=0) - outside.mean(axis=0)
        scores = self._compute_z_scores(difference[None], texts)[0]
        directions = self._embed_prompts(texts) - self._reference_embeddings.mean(axis=0)
        variance = sum((side @ directions.T).var(axis=0, ddof=1) / len(side) for side in (inside, outside))
        return scores, directions @ difference / np.sqrt(np.maximum(variance, 1e-12))

    def select_contrast_words(
        self, inside: np.ndarray, outside: np.ndarray, vocabulary: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Return the top words for what only the images `inside` show, and for what only those `outside` show."""
        scores, t_statistics = self.compute_contrasts(inside, outside, vocabulary)
        is_sure = (np.abs(scores) >= _MIN_CONTRAST_Z_SCORE) & (np.abs(t_statistics) >= _MIN_CONTRAST_T_STATISTIC)
        return _select_top_words(vocabulary, scores, is_sure & (scores > 0)), _select_top_words(
            vocabulary, -scores, is_sure & (scores < 0)
        )

    def _compute_z_scores(self, vectors: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        reference = vectors @ self._reference_embeddings.T
        mean, std = reference.mean(axis=1, keepdims=True), reference.std(axis=1, keepdims=True)
        return (vectors @ self._embed_prompts(texts).T - mean) / np.maximum(std, 1e-9)

    def _embed_prompts(self, texts: Sequence[str]) -> np.ndarray:
        if (key := tuple(texts)) not in self._prompt_embeddings:
            self._prompt_embeddings[key] = self._encoder.embed_texts([_PROMPT_TEMPLATE.format(text) for text in texts])
        return self._prompt_embeddings[key]

    @functools.cached_property
    def _reference_embeddings(self) -> np.ndarray:
        return self._embed_prompts(load_general_words()[::_REFERENCE_WORD_STRIDE])

    @functools.cached_property
    def _noise_embedding(self) -> np.ndarray:
        images = [_draw_dead_leaves(seed) for seed in range(_NOISE_IMAGE_COUNT)]
        return self._encoder.get_or_compute_embeddings(images, lambda: self._encoder.embed_images(images)).mean(axis=0)


def _select_top_words(vocabulary: Sequence[str], scores: np.ndarray, is_sure: np.ndarray) -> list[str]:
    """Return the sure words among those with the highest `scores`, without repeating one in the plural."""
    top_words: dict[str, str] = {}
    for index in map(int, np.argsort(-scores, kind="stable")[: 2 * _MAX_WORDS]):
        if is_sure[index]:
            top_words.setdefault(vocabulary[index].removesuffix("s"), vocabulary[index])
    return list(top_words.values())[:_MAX_WORDS]


def _draw_dead_leaves(seed: int) -> np.ndarray:
    """Draw a dead-leaves image (Lee, Mumford and Huang, 2001).

    Its overlapping ellipses have the statistics of a natural image but no content.
    """
    rng = np.random.default_rng(seed)
    base_color = rng.uniform(40, 200) + rng.normal(0, 20, 3)
    image = np.full((_NOISE_IMAGE_SIZE, _NOISE_IMAGE_SIZE, 3), base_color.clip(0, 255), np.uint8)
    leaf_count = rng.integers(20, 400)
    centers, angles = rng.integers(0, _NOISE_IMAGE_SIZE, (leaf_count, 2)), rng.uniform(0, 180, leaf_count)
    radii = (1.5 / np.sqrt(rng.uniform(0.002, 1, (leaf_count, 1))) * rng.uniform(0.3, 1.5, (leaf_count, 2))).astype(int)
    colors = (base_color + rng.normal(0, 45, (leaf_count, 1)) + rng.normal(0, 12, (leaf_count, 3))).clip(0, 255)
    for leaf in zip(centers.tolist(), radii.tolist(), angles.tolist(), colors.tolist(), strict=True):
        cv2.ellipse(image, *leaf[:3], 0, 360, leaf[3], -1, cv2.LINE_AA)
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.5))
