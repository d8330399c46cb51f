"""Conversion of neuron-concept associations to result records."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...export import Layer
from ..context.run_context import RunContext
from ..data.hierarchy_graph import ConceptNode
from ..results.neurons import ConceptProbe, MultimodalNeuron, Neuron, NeuronRole, find_common_category
from .association import ActivationDataset, AssociationResult, associate_neurons

TOP_NEURON_COUNT = 10


def build_probe_records(
    context: RunContext,
    layer: Layer,
    dataset: ActivationDataset,
    image_indices: NDArray[np.intp],
    nodes: Sequence[ConceptNode],
    moments_key: str,
    tolerance: float,
    should_attribute: bool | Sequence[bool] = True,
) -> tuple[list[ConceptProbe], AssociationResult]:
    """Associate neurons with the concepts of `dataset`, and return their records and the raw associations.

    `nodes` has an item per concept column, and `image_indices` one per row. The caller must store the
    serialized moments under `moments_key`, to which the records refer.
    """
    with context.track_stage("Shapley values", layer.name) as advance:
        seed = int(context.create_rng("shapley", layer.name).integers(2**63))
        associations = associate_neurons(
            dataset, seed=seed, tolerance=tolerance, should_attribute=should_attribute, progress=advance
        )
    records = []
    for column, (node, concept) in enumerate(zip(nodes, associations.concepts, strict=True)):
        record = ConceptProbe(
            name=node.name,
            layer=layer.name,
            f1=concept.f1,
            chance_f1=concept.chance_f1,
            shapley=[],
            shapley_se=[],
            withheld=concept.rejection_reason,
            photos=len(np.unique(image_indices[dataset.positives[:, column]])),
            classes=sorted(node.class_indices),
            moments=moments_key,
            column=column,
        )
        if (attribution := concept.attribution) is not None:
            record.shapley = _round_values(attribution.shapley)
            record.shapley_se = _round_values(attribution.shapley_se)
            record.shapley_error, record.coalitions = attribution.relative_error, attribution.coalition_count
            indices = attribution.responsible.tolist()
            record.responsible = [Neuron(index=index, sign=int(attribution.signs[index])) for index in indices]
            record.f1_by_count = attribution.f1_by_count
        records.append(record)
    return records, associations


def _round_values(values: NDArray[np.floating]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def find_multimodal_neurons(concepts: Sequence[ConceptProbe]) -> list[MultimodalNeuron]:
    """Return the neurons that are among the top neurons of several `concepts`, which are of one layer.

    Neurons shared by unrelated concepts, which have no common ancestor, come first.
    """
    roles_by_neuron: dict[int, list[NeuronRole]] = defaultdict(list)
    for concept in concepts:
        for rank, neuron in enumerate(concept.responsible[:TOP_NEURON_COUNT], start=1):
            roles_by_neuron[neuron.index].append(NeuronRole(concept=concept.name, rank=rank, sign=neuron.sign))
    neurons = [
        MultimodalNeuron(
            layer=concepts[0].layer,
            index=index,
            roles=sorted(roles, key=lambda role: role.rank),
            unrelated=find_common_category((role.concept for role in roles), concepts) is None,
        )
        for index, roles in roles_by_neuron.items()
        if len(roles) > 1
    ]
    return sorted(
        neurons, key=lambda neuron: (not neuron.unrelated, -sum(1 / role.rank for role in neuron.roles), neuron.index)
    )


def truncate_digest(digest: str) -> int:
    """Return the first 64 bits of the hexadecimal `digest`, which suffice to identify an image."""
    return int(digest[:16], 16)
