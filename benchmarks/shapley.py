"""Shapley values of neurons: conceptrt beside XGBoost with TreeSHAP, on the same vectors and cores.

    python benchmarks/shapley.py timm:vgg16.tv_in1k PHOTOS --layer features.26

HINT's reference code uses XGBoost (depth 10, 50 rounds) and TreeSHAP in place of the paper's Eq. S.3, so the
two use different value functions. Both map the activation vectors to one score per concept and neuron.
"""

import argparse
import time

import numpy as np
import xgboost

from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.hierarchy import load_hierarchy
from conceptrt.engine.neurons.association import ActivationDataset, associate_neurons
from conceptrt.engine.neurons.discriminant import Moments
from conceptrt.engine.neurons.shapley import DEFAULT_TOLERANCE, estimate_neuron_shapley_values
from conceptrt.engine.pipeline.hint_job import HintJob
from conceptrt.engine.pipeline.labeling import list_images_by_class
from conceptrt.engine.results.settings import HintSettings
from conceptrt.engine.runtime.threads import get_thread_count


def build_dataset(arguments: argparse.Namespace) -> tuple[list[str], ActivationDataset]:
    """Return the concept names, broadest first, and the activation dataset that `hint` would use."""
    with PipelineContext("benchmark", arguments.model, {}) as context:
        (layer,) = context.resolve_and_verify_layers(arguments.layer)
        by_class = list_images_by_class(context, arguments.photos, check_accuracy=False)
        network = context.model.network
        image_counts = {class_index: len(images) for class_index, images in by_class.items()}
        hierarchy = load_hierarchy(None, network.labels, network.synsets, context.model.classes.find_index)
        candidates = hierarchy.select_concepts(image_counts, 5, max(arguments.concepts, 16))
        indices = get_evenly_spaced_indices(len(candidates), arguments.concepts)
        names = arguments.concept or [candidates[index].name for index in indices]
        job = HintJob(context, [layer], HintSettings(concepts=names, max_photos=arguments.max_photos), None)
        nodes, images = job.select_inputs(by_class)
        (sampler,) = job.sample_activations(job.create_image_pass(), images)
    return [node.name for node in nodes], sampler.build_dataset(node.class_indices for node in nodes)


def get_evenly_spaced_indices(total: int, count: int) -> list[int]:
    count = min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def compute_shapley_values(
    dataset: ActivationDataset, seed: int = 0, tolerance: float = DEFAULT_TOLERANCE
) -> np.ndarray:
    moments = Moments.from_vectors(dataset.vectors, dataset.positives)
    return estimate_neuron_shapley_values(
        dataset.vectors, dataset.positives, moments, seed=seed, tolerance=tolerance
    ).values


def run_tree_shap(dataset: ActivationDataset, concept_indices: list[int]) -> tuple[np.ndarray, float]:
    """Return the scores of `concept_indices`, and the seconds extrapolated to all concepts, which share the binning."""
    start_time = time.perf_counter()
    binned, unbinned = (
        xgboost.QuantileDMatrix(dataset.vectors, nthread=get_thread_count()),
        xgboost.DMatrix(dataset.vectors),
    )
    binning_end_time = time.perf_counter()
    scores = []
    for concept_index in concept_indices:
        binned.set_label(dataset.positives[:, concept_index])
        settings = {
            "max_depth": 10,
            "objective": "binary:logistic",
            "tree_method": "hist",
            "nthread": get_thread_count(),
        }
        contributions = xgboost.train(settings, binned, 50).predict(unbinned, pred_contribs=True)
        scores.append(np.abs(contributions[:, :-1]).mean(axis=0))
    seconds_per_concept = (time.perf_counter() - binning_end_time) / len(concept_indices)
    return np.array(scores), binning_end_time - start_time + seconds_per_concept * dataset.positives.shape[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos")
    parser.add_argument("--layer")
    parser.add_argument("--concept", action="append", help="repeatable; by default selected from the images")
    parser.add_argument("--concepts", type=int, default=10, help="the number of concepts to select")
    parser.add_argument("--max-photos", type=int, default=4096)
    parser.add_argument("--peer-concepts", type=int, help="time XGBoost on only this many concepts, and extrapolate")
    parser.add_argument("--converge", action="store_true", help="also give the distance to converged values")
    parser.add_argument("--no-peers", action="store_true", help="time only conceptrt, once")
    arguments = parser.parse_args()

    names, dataset = build_dataset(arguments)
    row_count, channel_count = dataset.vectors.shape
    print(f"{len(names)} concepts, {channel_count} neurons, {row_count} vectors, {get_thread_count()} cores")
    warm_up_dataset = ActivationDataset(dataset.vectors[:, :16].copy(), dataset.positives, dataset.groups)
    compute_shapley_values(warm_up_dataset, tolerance=0.5)  # compiles the kernels

    start_time = time.perf_counter()
    values = compute_shapley_values(dataset)
    seconds = time.perf_counter() - start_time
    if arguments.no_peers:
        print(f"conceptrt {seconds:.2f} s")
        return
    associate_neurons(dataset)
    association_seconds = time.perf_counter() - start_time - seconds
    concept_indices = get_evenly_spaced_indices(len(names), arguments.peer_concepts or len(names))
    tree_shap_scores, tree_shap_seconds = run_tree_shap(dataset, concept_indices)

    scaling_note = (
        f" (timed on {len(concept_indices)} concept(s) and scaled)" if len(concept_indices) < len(names) else ""
    )
    print(f"XGBoost + TreeSHAP     {tree_shap_seconds:8.2f} s{scaling_note}")
    print(f"conceptrt              {seconds:8.2f} s  {tree_shap_seconds / seconds:6.1f} ×")
    print(f"with cross-validation  {association_seconds:8.2f} s  {tree_shap_seconds / association_seconds:6.1f} ×")

    references = {"another seed": compute_shapley_values(dataset, seed=1)}
    if arguments.converge:
        references["converged"] = compute_shapley_values(dataset, seed=2, tolerance=DEFAULT_TOLERANCE / 4)
    for concept_index, name in enumerate(names):
        cells = [f"{dataset.positives[:, concept_index].sum():6d} positives"]
        for label, reference in references.items():
            distance = np.linalg.norm((values - reference)[concept_index]) / np.linalg.norm(reference[concept_index])
            cells.append(f"{distance:.1%} from {label}")
        if concept_index in concept_indices:
            score_pair = values[concept_index], tree_shap_scores[concept_indices.index(concept_index)]
            top_neurons = (set(np.argsort(-scores)[:10]) for scores in score_pair)
            cells.append(f"{len(set.intersection(*top_neurons))} of the top ten shared with TreeSHAP")
        print(f"{name:24}", ", ".join(cells))


if __name__ == "__main__":
    main()
