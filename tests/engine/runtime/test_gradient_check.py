import numpy as np
import pytest
from support.graphs import build_small_cnn, load_test_network

from conceptrt.engine.runtime.gradient_check import check_gradient
from conceptrt.export import ModelError
from conceptrt.export.gradients.rule import Rule
from conceptrt.export.gradients.table import GUIDED_RULES, RULES
from conceptrt.export.verification import ImportVerifier

relu_backward = RULES["Relu"].backward
INCORRECT_RULES = {
    "no mask": lambda b, node, g, i: g,
    "too large": lambda b, node, g, i: b.Mul(relu_backward(b, node, g, i), 1.3),
    "wrong sign": lambda b, node, g, i: b.Neg(relu_backward(b, node, g, i)),
    "transposed": lambda b, node, g, i: b.Transpose(relu_backward(b, node, g, i), perm=[0, 1, 3, 2]),
    "zero": lambda b, node, g, i: b.Mul(g, 0.0),
    "not a number": lambda b, node, g, i: b.Mul(g, float("nan")),
    "guided": lambda b, node, g, i: GUIDED_RULES["Relu"].backward(b, node, g, i),
}


def check_first_relu(model, directory, **options):
    network = load_test_network(model, directory, task="classification", **options)
    return check_gradient(network, network.resolve_layer("relu_1"))


def test_correct_gradient_passes_deterministically(tmp_path):
    result = check_first_relu(build_small_cnn(), tmp_path)
    assert (result.layer, result.outcome) == ("relu_1", "passed")
    assert result == check_first_relu(build_small_cnn(), tmp_path)


@pytest.mark.parametrize("fault", INCORRECT_RULES)
def test_incorrect_rule_raises(fault, tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Relu", Rule(INCORRECT_RULES[fault]))
    with pytest.raises(ModelError, match="the gradient at 'relu_1' is"):
        check_first_relu(build_small_cnn(), tmp_path)


@pytest.mark.parametrize(
    "middle",
    [
        "hidden = MaxPool<kernel_shape=[3,3], strides=[2,2]>(r1)",  # ties among a ReLU's zeros
        "hidden = Add(r1, c1)",  # a skip connection
    ],
)
def test_ties_and_skip_connections_pass(middle, tmp_path):
    assert check_first_relu(build_small_cnn(middle=middle), tmp_path).outcome == "passed"


def test_inconclusive_check_raises_unless_allowed(tmp_path):
    model = build_small_cnn(last="y = Add(scores, offset)", offset=1e9)
    with pytest.raises(ModelError, match=r"'relu_1' can't be verified.*`allow_unverified=True`"):
        check_first_relu(model, tmp_path)
    assert check_first_relu(model, tmp_path, allow_unverified=True).outcome == "inconclusive"


def test_layer_that_only_saturated_colors_activate_passes(tmp_path):
    magenta = np.zeros((3, 3, 1, 1), np.float32)
    magenta[:, :, 0, 0] = [1, -2, 1]
    first = "excess = Conv(x, magenta, threshold) image = Relu(excess)"
    model = build_small_cnn(first=first, magenta=magenta, threshold=np.float32([-1.7, -1.71, -1.72]))
    assert check_first_relu(model, tmp_path).outcome == "passed"


def test_batch_dependent_model_raises_on_import(tmp_path):
    model = build_small_cnn(first="image = CumSum(x, axis)", axis=np.array(0))
    with pytest.raises(ModelError, match=r"After import.*depend on the other images"):
        check_first_relu(model, tmp_path)


def test_batch_dependent_model_raises_in_the_gradient_check(tmp_path, monkeypatch):
    model = build_small_cnn(first="image = CumSum(x, axis)", axis=np.array(0))
    monkeypatch.setattr(ImportVerifier, "verify_model", lambda *_: None)
    with pytest.raises(ModelError, match="With this model, an image's logits depend on the other images"):
        check_first_relu(model, tmp_path)
