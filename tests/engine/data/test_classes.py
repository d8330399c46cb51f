import pytest

from conceptrt.engine import InputError
from conceptrt.engine.data.classes import ClassNames

CLASSES = ClassNames(
    ["zebra", "garbage truck, dustcart", "crane", "crane", "Größe"],
    ["n02391049", "n03417042", "n02012849", "n03126707", "n00000001"],
)


@pytest.mark.parametrize("name", ["Garbage_Truck", "dustcart", "N03417042", "n03417042-truck", "1", "001", 1])
def test_class_resolves_by_label_synonym_synset_or_index(name):
    assert CLASSES.resolve_index(name) == 1


def test_numeric_label_takes_precedence_over_index():
    assert ClassNames(["1", "0"]).resolve_index("0") == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("crane", "several classes"), ("zebre", "Did you mean 'zebra'"), (5, "no class 5"), (-1, "no class")],
)
def test_unknown_or_ambiguous_class_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        CLASSES.resolve_index(name)
