"""Cascading weight randomization, and its effect on a concept's saliency maps and probe heatmaps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ...export import Layer
from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..metrics.localization import compute_saliency_agreement
from ..neurons.discriminant import Moments
from ..neurons.salient_regions import SalientActivationSampler, compute_saliency_map
from ..results.checks import MapSimilarity, SanityMethod, SanityResult, SanityStep
from ..runtime.model import Model
from ..runtime.saliency import SALIENCY_METHODS, resolve_saliency_method, stream_saliency
from ..runtime.threads import map_parallel
from ..visualization.thumbnails import encode_jpeg, make_thumbnail_row, overlay_heatmap, resize_to_height

_FOLD_COUNT = 4
_MAX_THUMBNAILS, _THUMBNAIL_HEIGHT = 2, 88
_CONSTANT_MAP_REASON = "it is the same at every position of this layer, as a gradient is before a linear head"


class _Heatmaps(NamedTuple):
    """Maps of shape (image_count, height, width) at the feature map's resolution, with values in [0, 1]."""

    saliency: np.ndarray
    classifier: np.ndarray


def select_methods(model: Model, layer: Layer, requested: Iterable[str] | None) -> tuple[list[str], dict[str, str]]:
    """Return the saliency methods to test, and the reason for each excluded one."""
    if selected := {resolve_saliency_method(model, layer, name) for name in requested or ()}:
        return [method for method in SALIENCY_METHODS if method in selected], {}
    if model.network.has_rectifiers(layer):
        return list(SALIENCY_METHODS), {}
    reason = "no rectifier follows the layer, so it would be the plain gradient"
    return [method for method in SALIENCY_METHODS if method != "guided"], {"guided": reason}


@dataclass(frozen=True)
class SanityJob:
    """The sanity check at `layer` on fixed `images` of one concept."""

    context: PipelineContext
    images: Sequence[DecodedImage]
    layer: Layer
    aggregation: str
    pass_count: int

    def build_section(self, concept: str, methods: list[str], excluded: dict[str, str], steps: int) -> SanityResult:
        """Randomize the model in `steps` steps, and compare the maps of `concept` with those of the intact model.

        `methods` and `excluded` are the result of `select_methods`.
        """
        context, model = self.context, self.context.model
        intact_features, heatmaps = self._compute_heatmaps(model, methods, "intact")
        history = {method: [maps] for method, maps in heatmaps.items() if maps.saliency.any()}
        if not history:
            raise InputError(
                f"The {methods[0]} saliency can't be tested: {_CONSTANT_MAP_REASON}. Use gradient-x-activation."
            )
        randomized, intact_steps, seed = [], 0, int(context.create_rng("weights").integers(2**63))
        for network, layer_names in model.network.randomize_weights(steps, seed):
            randomized.append(list(layer_names))
            features, heatmaps = self._compute_heatmaps(model.with_network(network), history, f"step {len(randomized)}")
            intact_steps += bool(np.abs(features - intact_features).max() <= 1e-4 * np.abs(intact_features).max())
            for method, maps in heatmaps.items():
                history[method].append(maps)

        backgrounds = [resize_to_height(image.pixels, _THUMBNAIL_HEIGHT) for image in self.images[:_MAX_THUMBNAILS]]
        context.result.thumbnails["sanity/photos"] = encode_jpeg(make_thumbnail_row(backgrounds))
        return SanityResult(
            concept=concept,
            layer=self.layer.name,
            photos=len(self.images),
            randomized=randomized,
            intact_steps=intact_steps,
            methods=[self._compare_steps(method, maps, backgrounds) for method, maps in history.items()],
            left_out=excluded | {method: _CONSTANT_MAP_REASON for method in methods if method not in history},
            picture="sanity/photos",
        )

    def _compute_heatmaps(
        self, model: Model, methods: Iterable[str], subject: str
    ) -> tuple[np.ndarray, dict[str, _Heatmaps]]:
        """Return `model`'s activations, shape (image_count, channel_count, h, w), and each method's maps."""
        name, heatmaps = self.layer.name, {}
        features = np.empty((len(self.images), self.layer.channel_count, *self.layer.grid), np.float32)
        for method in methods:
            # Methods that request the same outputs reuse one session.
            output_names = [f"activation:{name}", "logits", *([] if method == "guided" else [f"gradient:{name}"])]
            stream = stream_saliency(
                model,
                self.images,
                {name: method},
                lambda image: image.pixels,
                lambda image: image.record.class_index or 0,
                outputs=output_names,
                use_target_seed=True,
                steps=self.pass_count,
                seed=self.context.seed,
            )
            saliencies = []
            for index, (_, outputs) in enumerate(self.context.track_items(method, stream, subject, len(features))):
                features[index] = self.layer.to_feature_map(outputs[f"activation:{name}"][None])[0]
                saliencies.append(compute_saliency_map(self.layer, outputs[f"saliency:{name}"], self.aggregation))
            with self.context.track_stage("fitting classifiers", subject):
                heatmaps[method] = _Heatmaps(np.array(saliencies), self._predict_out_of_fold(features, saliencies))
        return features, heatmaps

    def _predict_out_of_fold(self, features: np.ndarray, saliencies: Sequence[np.ndarray]) -> np.ndarray:
        """Return cross-validated probe heatmaps, shape (image_count, h, w).

        A probe fitted on an image's own regions would only reproduce that image's saliency map.
        """
        records = [image.record for image in self.images]
        sampler = SalientActivationSampler(self.layer, len(records))
        for record, feature_map, saliency in zip(records, features, saliencies, strict=True):
            sampler.add_image(record, feature_map, saliency)
        heatmaps = np.zeros((len(records), *self.layer.grid))
        if not len(sampler.image_indices):
            return heatmaps
        dataset = sampler.build_dataset([{record.class_index or 0 for record in records}])
        folds = np.unique([record.group_id for record in records], return_inverse=True)[1] % _FOLD_COUNT

        def predict_fold(fold: int) -> None:
            if (is_training := folds[sampler.image_indices] != fold).any():
                moments = Moments.from_vectors(dataset.vectors[is_training], dataset.positives[is_training])
                probe, in_fold = moments.fit(balanced=True), folds == fold
                heatmaps[in_fold] = [probe.compute_heatmaps(feature_map)[0] for feature_map in features[in_fold]]

        list(map_parallel(predict_fold, range(_FOLD_COUNT)))
        return heatmaps

    def _compare_steps(self, method: str, history: list[_Heatmaps], backgrounds: list[np.ndarray]) -> SanityMethod:
        """Compare each step of `history` with the intact model's (the first), and store its maps and thumbnails."""

        def compare_maps(step: int, kind: str) -> MapSimilarity:
            maps, intact_maps = getattr(history[step], kind), getattr(history[0], kind)
            _, spearman, ssim = np.array(list(map(compute_saliency_agreement, maps, intact_maps, strict=True))).T
            key = f"sanity/{method}/{step}/{kind}"
            overlays = list(map(overlay_heatmap, backgrounds, maps, repeat(self.layer.geometry)))
            self.context.result.arrays[key] = maps.astype(np.float32)
            self.context.result.thumbnails[key] = encode_jpeg(make_thumbnail_row(overlays))
            return MapSimilarity(
                spearman=spearman.mean(),
                spearman_se=spearman.std(ddof=1) / np.sqrt(len(maps)),
                ssim=ssim.mean(),
                flat=int(np.sum(np.ptp(maps, axis=(1, 2)) == 0)),
                maps=key,
                picture=key,
            )

        steps = [
            SanityStep(saliency=compare_maps(step, "saliency"), classifier=compare_maps(step, "classifier"))
            for step in self.context.track_items("comparing maps", range(len(history)), method)
        ]
        return SanityMethod(name=method, steps=steps)
