import pytest
from pydantic import ValidationError

from conceptrt.engine.results.checks import TransferMetrics

METRICS = {"trained_on": "real", "photos": 4, "pointing": 0.5, "pointing_interval": (0.2, 0.8), "highlighted": 0.1}


def test_transfer_metrics_reject_unknown_key():
    with pytest.raises(ValidationError, match="acuracy"):
        TransferMetrics.model_validate(METRICS | {"acuracy": 0.3})
