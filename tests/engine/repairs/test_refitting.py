"""The refit of a last layer, against the same objective in torch."""

import numpy as np
import pytest
import torch

from conceptrt.engine.repairs.refitter import Penalties
from conceptrt.engine.repairs.refitting import ClassifierRefitter, Labels
from conceptrt.export.last_layer import LinearParameters


@pytest.mark.parametrize("keeps_old_weights", [True, False])
@pytest.mark.parametrize(
    ("output_count", "class_count", "is_multilabel"),
    [(1, 2, False), (3, 3, False), (6, 3, False), (3, 3, True)],
    ids=["one logit", "all classes", "partial", "multi-label"],
)
def test_refit_matches_torch_minimum(output_count, class_count, is_multilabel, keeps_old_weights):
    rng = np.random.default_rng(output_count)
    features, labels = rng.normal(1, 2, (3, 30, 6)), np.arange(30) % 4 % class_count
    old_layer = LinearParameters(rng.normal(size=(output_count, 6)), rng.normal(size=output_count))
    is_partial, is_used = output_count > class_count, np.arange(30) % 5 > 0
    sample_weights = rng.random((3, 30)) * is_used
    signs = np.outer(np.where(labels == 0, 1, -1), np.arange(output_count) == 0) if is_multilabel else None
    x, weights, bias, row_weights = map(torch.tensor, (features, old_layer.weights, old_layer.bias, sample_weights))
    is_trainable = (torch.arange(output_count) == 0) | (not (is_partial or is_multilabel))
    is_kept = ~is_trainable | keeps_old_weights | is_partial
    weights, bias = weights * is_kept[:, None], bias * is_kept
    weight_delta, bias_delta = (torch.zeros_like(tensor, requires_grad=True) for tensor in (weights, bias))
    targets = np.minimum(labels, 1) if is_partial or is_multilabel else labels

    def to_decision_logits(z):
        if output_count == 1:
            return torch.cat([-z, z], -1) / 2
        return z[..., :1] if is_partial or is_multilabel else z - z.mean(-1, True)

    def compute_loss():
        optimizer.zero_grad()
        logit_deltas = (x @ weight_delta.T + bias_delta) * is_trainable
        scores = logits = x @ weights.T + bias + logit_deltas
        if is_partial or is_multilabel:
            scores = torch.stack([logits[..., 0], logits[..., 1:].logsumexp(-1) * is_partial], -1)
        elif output_count == 1:
            scores = to_decision_logits(logits)
        total = (row_weights * -scores.log_softmax(-1)[:, range(30), targets]).sum() / row_weights.sum()
        total += 0.1 * x.flatten(0, 1).var(0, correction=0).mean() * to_decision_logits(weight_delta.T).square().sum()
        differences = to_decision_logits(logits[1:] - logits[0])[:, is_used]
        total += 3 / len(set(targets)) * differences.square().sum(-1).mean()
        total += is_partial * logit_deltas[0, is_used & (labels != 0)].square().sum() / is_used.sum()
        total.backward()
        return total

    optimizer = torch.optim.LBFGS([weight_delta, bias_delta], max_iter=500, line_search_fn="strong_wolfe")
    optimizer.step(compute_loss)
    refitter = ClassifierRefitter(old_layer, features.reshape(90, 6), np.arange(90) % 30, Labels(labels, signs), [0])
    (new_layer,) = refitter.fit_layers(sample_weights.ravel(), Penalties(0.1, 3, keeps_old_weights))
    np.testing.assert_allclose(new_layer.weights, (weights + weight_delta).detach(), atol=2e-3)
    np.testing.assert_allclose(new_layer.bias, (bias + bias_delta).detach(), atol=5e-3)


def test_multilabel_margin_counts_false_positives_of_repaired_labels_only():
    layer, logits = LinearParameters(np.eye(3), None), np.array([[2.0, -1, 5], [2, 1, 5], [-3, -1, 5]])
    labels = Labels(np.zeros(3, int), np.array([[1, -1, 0]] * 3))
    assert labels.compute_margins(layer, logits).tolist() == [1, -1, -3]
