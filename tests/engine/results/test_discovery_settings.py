import pytest

from conceptrt.engine import AceSettings, InputError
from conceptrt.engine.results.settings import DiscoverySettings, validate_settings


def test_default_cluster_count_depends_on_the_method():
    assert validate_settings(DiscoverySettings, AceSettings(fill=0)).clusters == 20
    assert validate_settings(DiscoverySettings, method="ACE").clusters == 25


def test_explicit_setting_overrides_the_method_default():
    assert validate_settings(DiscoverySettings, AceSettings(clusters=25)).clusters == 25


def test_dbscan_implies_the_ace_method():
    assert validate_settings(DiscoverySettings, clustering="dbscan").method == "ace"


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"method": "craft"}, "regions, ace"), ({"method": "regions", "clustering": "dbscan"}, '`method="ace"`')],
)
def test_invalid_method_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        validate_settings(DiscoverySettings, fields)
