import pytest

from conceptrt.engine.plurals import format_count


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, "image"), "0 images"),
        ((1, "class"), "1 class"),
        ((2, "class"), "2 classes"),
        ((3, "more category"), "3 more categories"),
        ((2, "key"), "2 keys"),
        ((1, "file was", "files were"), "1 file was"),
        ((2, "file was", "files were"), "2 files were"),
    ],
)
def test_format_count(arguments, expected):
    assert format_count(*arguments) == expected
