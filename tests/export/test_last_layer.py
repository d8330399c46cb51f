"""Finding a classifier's last linear layer."""

import pytest
from support.graphs import build_small_cnn, load_test_network

from conceptrt.export import ModelError


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"last": "y = Relu(scores)"}, "the operator Relu"),
        ({"last": "y = Gemm<alpha=2.0>(scores, w4)", "w4": (4, 4)}, "one weight for each feature"),
        ({"last": "product = MatMul(scores, w4)\ny = MatMul(product, w4)", "w4": (4, 4)}, "shares its weights"),
    ],
)
def test_unsupported_last_layer_is_rejected(parts, reason, tmp_path):
    with pytest.raises(ModelError, match=reason):
        load_test_network(build_small_cnn(**parts), tmp_path).find_last_layers()
