"""The concept banks and the concepts of a stored run."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.hierarchy_graph import format_suggestion, normalize_name
from ..data.splits import interleave
from ..features.embedding import Embedder
from ..features.segmentation import Segment
from ..features.whole_images import WholeImagePass
from ..results.concepts import ClassResult, Concept
from ..results.result import StoredResult
from ..results.settings import DiscoverySettings
from ..runtime.threads import make_lazy
from .bank import ConceptBank, create_bank
from .calibration import calibrate_on_baselines, calibrate_on_run
from .examples import load_examples
from .presence import PresenceTest
from .serialization import get_presence_key

_MAX_CALIBRATION_CONCEPTS = 16


def load_bank(
    embedder: Embedder,
    settings: DiscoverySettings,
    class_result: ClassResult,
    arrays: Mapping[str, np.ndarray],
    calibrate: Callable[[ConceptBank], PresenceTest] = lambda bank: calibrate_on_baselines(bank, []),
) -> ConceptBank:
    """Rebuild the bank of `class_result` from a result's `arrays`. If they lack its presence test, use `calibrate`."""
    bank, prefix = create_bank(embedder, settings), f"{class_result.bank}/"
    bank.extractor.directions = np.array(
        [arrays[item.examples.centre] for item in class_result.concepts if item.examples]
    )
    bank.extractor.parameters = {
        key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)
    }
    stored = arrays.get(get_presence_key(class_result.bank))
    get_test = make_lazy(lambda: calibrate(bank) if stored is None else PresenceTest.from_array(stored))
    return replace(bank, get_presence_test=get_test)


def get_discovered_classes(result: StoredResult) -> list[ClassResult]:
    """Return the classes of `result` that have concepts.

    Raise `InputError` if there are none, or if `result` was saved without their examples.
    """
    classes = [class_result for class_result in result.ace.classes if class_result.concepts] if result.ace else []
    if not classes:
        raise InputError("That run discovered no concepts. Give the output of an ace or audit run.")
    if not result.arrays:
        raise InputError("That run was saved without its images, so its concepts can't be used again.")
    return classes


def make_bank_loader(
    context: PipelineContext, result: StoredResult, layer_name: str, image_pass: WholeImagePass | None = None
) -> Callable[[ClassResult], ConceptBank]:
    """Return a function that loads the bank of a class of `result` at `layer_name`.

    `context` must hold the model that produced `result`. `image_pass` supplies feature maps, if it is given.
    """

    def iter_calibration_segments() -> Iterator[Segment]:
        """Yield stored examples, so that an image's masks don't depend on the other input images."""
        cache: dict[str, DecodedImage] = {}
        concept_lists = (
            class_result.concepts for class_result in get_discovered_classes(result) if class_result.layer == layer_name
        )
        for concept in islice(interleave(concept_lists), _MAX_CALIBRATION_CONCEPTS):
            yield from load_examples(result, concept, cache)[:2]

    layer = context.model.calibrate_grid(context.model.network.resolve_layer(layer_name))
    settings = result.provenance.get_discovery_settings()
    # Only segments are embedded in a precision that needs calibration.
    embedder = Embedder(context, layer, settings, iter_calibration_segments() if settings.uses_segments else ())
    embedder = embedder.copy_for_class(image_pass) if image_pass else embedder
    banks: dict[int, ConceptBank] = {}

    def get_bank(class_result: ClassResult) -> ConceptBank:
        if class_result.index not in banks:
            calibrate = functools.partial(calibrate_on_run, result=result, class_result=class_result)
            banks[class_result.index] = load_bank(embedder, settings, class_result, result.arrays, calibrate)
        return banks[class_result.index]

    return get_bank


def find_discovered_concept(result: StoredResult, name: str) -> tuple[ClassResult, Concept]:
    """Return the class and the concept of `result` called `name`, by exact match or else by normalized name."""
    candidates = [
        (class_result, concept) for class_result in get_discovered_classes(result) for concept in class_result.concepts
    ]
    matches = [pair for pair in candidates if pair[1].name == name] or [
        pair for pair in candidates if normalize_name(pair[1].name) == normalize_name(name)
    ]
    if len(matches) != 1:
        hint = (
            format_suggestion(name, (concept.name for _, concept in candidates))
            or f" Use a name such as {candidates[0][1].name!r}."
        )
        raise InputError(f"{name!r} doesn't name one discovered concept of the run.{hint}")
    return matches[0]
