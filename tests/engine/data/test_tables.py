import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine.data.tables import open_table, read_text, read_toml
from conceptrt.export.errors import InputError

COLUMNS = {"path": ["path", "file name", "image"], "label": ["label", "class"], "group": ["patient"]}
EXPECTED_CELLS = [{"path": "a.jpg", "label": "cat"}, {"path": "b c.jpg", "label": "dog"}]


def read_table(path):
    table = open_table(path, COLUMNS, ["path", "label"])
    return list(
        table.iter_rows({name: table.find_column(aliases) for name, aliases in COLUMNS.items()}, ["path", "label"])
    )


def parse_table_text(directory, text):
    (directory / "t.csv").write_bytes(text.encode())
    return read_table(directory / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.jpg,cat\nb c.jpg,dog",
        "\ufeffPath;LABEL\r\na.jpg;cat\r\n;\r\n\r\nb c.jpg;dog\r\n",
        "sep=|\n Class | File_Name \ncat|a.jpg\ndog|b c.jpg\n",
        "Photos, spring; v2\nLabel\n\nid\timage\tlabel\t\n1\ta.jpg\tcat\t\n2\tb c.jpg\tdog\n",
        'path, label\ra.jpg, "cat"\rpath, label\r"b c.jpg",dog,,\r',
        "image,path,label\n1,a.jpg,cat\n2,b c.jpg,dog\n",
    ],
)
def test_csv_dialects_give_same_rows(tmp_path, text):
    assert [row.cells for row in parse_table_text(tmp_path, text)] == EXPECTED_CELLS


def test_rows_have_line_numbers(tmp_path):
    assert [row.line_number for row in parse_table_text(tmp_path, "sep=,\nTitle\npath,label\n\na,b\nc,d\n")] == [5, 6]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,cat\n", "no header row.*path or file name"),
        ("path,kind\na.jpg,cat\n", "no header row.*label or class"),
        ("\n\n", "empty"),
        ("path,label\n", "no rows"),
        ("path,label\na.jpg,\n", "line 2 has no label"),
        ("path,label\na.jpg,tench, Tinca\n", "line 2 has 3 cells"),
        ("path,label,Label\na,b,c\n", "more than one column"),
        ('path,label\na,"b\nc,d\n', "quote left open"),
        pytest.param("path,label\n" + "a,b\n" * 1_000_100, "limit of 1,000,000 rows", id="long"),
        pytest.param("path,label\n" + "," * 2**21, "line 2 .*over the limit", id="wide"),
    ],
)
def test_invalid_table_reports_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        parse_table_text(tmp_path, text)


@pytest.mark.parametrize("part", ["a", '"a.\\"b"', " 'a' "])
@pytest.mark.parametrize("template", ["{} = 1", "  [[ {} ]]", "x = {{ y = 1, {} = 1 }}"])
def test_long_toml_key_is_rejected_before_parsing(tmp_path, part, template):
    (tmp_path / "t.toml").write_text("seed = 0\n" + template.format(".".join([part] * 5000)))
    with pytest.raises(InputError, match="line 2 is over the limit of 32 parts"):
        read_toml(tmp_path / "t.toml")


CELL_TEXT = st.text('xyé ,;|\t"', min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([("path", "label"), *rows])
    assert [tuple(row.cells.values()) for row in read_table(path)] == rows


def test_unreadable_file_reports_cause(tmp_path):
    (tmp_path / "wide").write_text("path", encoding="utf-16")
    for name, limit, cause in [
        ("wide", 99, "not UTF-8"),
        ("wide", 4, "larger than the limit"),
        ("absent", 99, "does not exist"),
        (".", 99, "not a file"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name, limit)
