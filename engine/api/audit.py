"""The main analysis: concept discovery, attribution shares and neuron attribution."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ..comparison.gates_file import GateSource
from ..comparison.single_run import check_gates, load_single_run_gates
from ..context.pipeline_context import PipelineContext
from ..data.image_sources import ImageSource
from ..naming.embeddings import get_top_neurons, list_concepts
from ..naming.encoder import EncoderSource, resolve_encoder
from ..naming.vocabulary import VocabularySource, load_vocabulary
from ..naming.words import add_words
from ..pipeline.audit_job import AuditJob
from ..pipeline.class_selection import ClassSelection, resolve_normal_class
from ..pipeline.dataset import load_dataset
from ..pipeline.discovery_job import DiscoveryJob, warm_up_discovery
from ..pipeline.hint_job import HintJob, HintKeywords, split_keywords
from ..report.result import Result
from ..results.settings import AceSettings, DiscoverySettings, validate_settings


def audit(
    model: Any,
    photos: ImageSource,
    *,
    method: str | None = None,
    layers: str | Iterable[str] | None = None,
    classes: ClassSelection = None,
    random: ImageSource | None = None,
    evidence: bool | None = None,
    full: bool | None = None,
    truth: str | os.PathLike[str] | None = None,
    normal_class: str | int | None = None,
    settings: AceSettings | Mapping[str, Any] | None = None,
    check_accuracy: bool = True,
    gates: GateSource | None = None,
    names: bool = False,
    encoder: EncoderSource | None = None,
    vocabulary: VocabularySource | None = None,
    **keywords: Unpack[HintKeywords],
) -> Result:
    """Evaluate the model, discover each class's concepts and their shares, and find significant ones' neurons.

    Parameters
    ----------
    model
        A `Model`, or any source that `Model` accepts.
    photos
        A directory of class subdirectories, a CSV file, a flat directory, or in-memory images.
        A class needs at least 20 images.
    method
        ``regions`` (the default) partitions each image into whole parts. ``ace`` clusters segments, as in
        the paper.
    layers
        The names of the layers to analyze. By default, the model's default layer.
    classes
        Class names, WordNet ids or indices. By default, all classes that have enough images.
    random
        Unrelated images, used as baselines and as the source of random segments.
        By default, the images of the other classes.
    evidence
        False skips the tests on held-out images, which dominate the run time. The result then has no
        attribution shares, and `significant` is None.
    gates
        As in `evaluate`.
    full
        Add TCAV, the occlusion tests and stitching, which describe the concepts and affect no verdict.
        The method ``ace`` always includes them.
    truth
        Ground-truth boxes or masks of the objects, in any format that `locate` reads. They are used to
        measure the attribution share outside the object, and as in `evaluate`.
    normal_class
        The class that shows nothing of interest, such as parts without a defect. Misses and false rejects are then
        counted apart, and its images fill in for a removed object. They are also the baseline images of the other
        classes, and its own concepts are discovered only if `classes` names it.
    settings
        An `AceSettings`, or a mapping of the fields that differ from its defaults.
    check_accuracy
        False skips the check that the model's predictions agree with the images' labels.
    names
        Add descriptive words to the concepts and top neurons, as `name` does.
    encoder
        The image–text model that selects those words, as in `name`. Implies `names`.
    vocabulary
        The words to select from, as in `name`. Implies `names`.
    **keywords
        `concepts`, `hierarchy`, `saliency`, `aggregate`, `tolerance` and `max_photos`, as in `hint`, and the
        keywords of `Controls`. With `classes`, the default concepts are those that contain one of these classes.
    """
    discovery_settings = validate_settings(DiscoverySettings, settings, method=method, evidence=evidence, full=full)
    rules = load_single_run_gates(gates)
    hint_settings, hierarchy, controls = split_keywords(keywords)
    words = load_vocabulary(vocabulary) if names or encoder is not None or vocabulary is not None else None
    with PipelineContext("audit", model, controls) as context:
        warm_up_discovery(context.model, layers, discovery_settings)
        selected_layers = context.resolve_and_verify_layers(layers)
        hint_job = HintJob(context, selected_layers, hint_settings, hierarchy)
        image_pass = hint_job.create_image_pass()
        image_pass.warm_up()
        dataset = load_dataset(context, photos, classes, truth, check_accuracy=check_accuracy)
        normal_index = resolve_normal_class(context, dataset.by_class, normal_class)
        job = DiscoveryJob(context, dataset, discovery_settings, random, image_pass, normal_index)
        encoder_files = None if words is None else resolve_encoder(None, encoder, context)
        result = AuditJob(context, selected_layers, dataset, image_pass, job, hint_job, normal_index).build_result(
            photos
        )
        if words and encoder_files and (list_concepts(result) or get_top_neurons(result)):
            result = add_words(context, result, encoder_files, words, vocabulary, photos)
        result.gates, result.verdict = check_gates(rules, result)
        result.timings = context.get_timings()
        return result
