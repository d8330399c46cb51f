"""Image tables: columns are detected unambiguously, or the error names the option that selects them."""

import contextlib
import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.engine import InputError
from conceptrt.engine.data.classes import ClassNames
from conceptrt.engine.data.ground_truth import load_annotations
from conceptrt.engine.data.image_sources import list_images
from conceptrt.engine.data.image_table import PhotoTable

CLASSES = ClassNames(["mel", "nv", "image"])
COLUMNS = {
    "files": [f"{index}.jpg" for index in range(12)],
    "stems": [str(index) for index in range(12)],
    "names": ["mel", "nv"] * 6,
    "others": ["nv", "nv", "mel"] * 4,
    "numbers": ["0", "1"] * 6,
    "words": ["melanoma", "naevus"] * 6,
    "pairs": [f"p{index // 2}" for index in range(12)],
    "quadruples": [f"q{index // 4}" for index in range(12)],
    "blank": [""] * 12,
    "notes": [f"note {index}" for index in range(12)],
}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    for index, name in enumerate(COLUMNS["files"]):
        for directory in (root, root / "images" / f"part{index % 2}"):
            directory.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()
    return root


def write_table(image_directory, **columns):
    rows = [columns, *zip(*(COLUMNS[content] for content in columns.values()), strict=True)]
    (image_directory / "t.csv").write_text("\n".join(map(",".join, rows)))
    return image_directory / "t.csv"


def summarize_images(source, classes=CLASSES):
    return [(record.source.name, record.class_index, record.group) for record in list_images(source, classes, print)]


def build_expected_entries(labeled=True, groups=None):
    labels = [0, 1] * 6 if labeled else [None] * 12
    return list(zip(COLUMNS["files"], labels, COLUMNS.get(groups, [None] * 12), strict=True))


@pytest.mark.parametrize("column_name", ["diagnosis", "labels", "class_id", "y", "Befund"])
@pytest.mark.parametrize("content", ["names", "numbers", "words"])
def test_ambiguous_label_column_is_rejected(image_directory, column_name, content):
    csv_path = write_table(image_directory, path="files", **{column_name: content})
    with pytest.raises(InputError, match=f"label could be in '{column_name}'.*`label_column`"):
        summarize_images(csv_path)
    assert summarize_images(PhotoTable(csv_path, label_column="None", group_column="none")) == build_expected_entries(
        labeled=False
    )
    assert summarize_images(csv_path, None) == build_expected_entries(labeled=False)


@pytest.mark.parametrize(
    ("column_name", "content"),
    [("patient_no", "quadruples"), ("case_id", "pairs"), ("animal", "pairs"), ("MRN", "quadruples")],
)
def test_ambiguous_group_column_is_rejected(image_directory, column_name, content):
    csv_path = write_table(image_directory, img_path="files", label="names", **{column_name: content})
    with pytest.raises(InputError, match=f"marked in '{column_name}'.*`group_column`"):
        summarize_images(csv_path)
    assert summarize_images(PhotoTable(csv_path, group_column=column_name.upper())) == build_expected_entries(
        groups=content
    )
    assert summarize_images(PhotoTable(csv_path, group_column="none")) == build_expected_entries()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": "blank"}, "'label' .* is empty.*`label_column`"),
        ({"label": "names", "group": "blank", "animal": "pairs"}, "marked in 'group', 'animal'"),
        ({"category": "others", "target": "names"}, "label could be in 'category', 'target'"),
        ({"label": "names", "group": "pairs", "patient_no": "quadruples"}, "marked in 'group', 'patient_no'"),
    ],
)
def test_known_column_does_not_hide_other_candidates(image_directory, columns, message):
    with pytest.raises(InputError, match=message):
        summarize_images(write_table(image_directory, path="files", **columns))


def test_unrelated_columns_are_ignored(image_directory):
    unrelated_columns = {
        "id": "stems",
        "notes": "notes",
        "split": "quadruples",
        "class_id": "numbers",
        "predicted": "others",
    }
    assert (
        summarize_images(write_table(image_directory, path="files", label="names", **unrelated_columns))
        == build_expected_entries()
    )


def test_nested_group_column_is_ignored(image_directory):
    nested = write_table(image_directory, path="files", label="names", subject_id="quadruples", lesion_id="pairs")
    assert summarize_images(nested) == build_expected_entries(groups="quadruples")


@pytest.fixture
def bare_name_table(image_directory):
    csv_path = write_table(image_directory, lesion_id="pairs", image_id="stems", dx="names", site="quadruples")
    return PhotoTable(csv_path, label_column="DX", group_column="lesion_id", photo_folder=image_directory / "images")


def test_bare_names_resolve_in_image_directory(image_directory, bare_name_table):
    assert list_images(bare_name_table, CLASSES, print)[3].source == image_directory / "images/part1/3.jpg"
    assert summarize_images(bare_name_table) == build_expected_entries(groups="pairs")


def test_table_settings_round_trip(image_directory, bare_name_table):
    table_settings = bare_name_table.to_settings(CLASSES)
    assert list(table_settings.values()) == ["image_id", "dx", "lesion_id", str(image_directory / "images")]
    restored_table = PhotoTable.from_settings(bare_name_table.file, table_settings)
    assert summarize_images(restored_table) == build_expected_entries(groups="pairs")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"scan": "files", "label": "names"}, {}, "`path_column`"),
        ({"path": "notes"}, {}, "None of the images.*`photo_folder`"),
        ({"path": "stems"}, {"photo_folder": ""}, "line 2: '0' could be .* or"),
        ({"path": "files"}, {"photo_folder": "absent"}, "no directory"),
        ({"path": "files", "dx": "names"}, {"label_column": "diagnosis"}, "It has 'path', 'dx'"),
    ],
)
def test_missing_column_or_file_is_reported(image_directory, columns, options, message):
    options = {key: image_directory / value if key == "photo_folder" else value for key, value in options.items()}
    with pytest.raises(InputError, match=message):
        summarize_images(PhotoTable(write_table(image_directory, **columns), **options))


def test_headerless_row_is_not_parsed_as_header(image_directory):
    (image_directory / "t.csv").write_text("0.jpg;nv\n1.jpg;image\n2.jpg;mel\n")
    assert summarize_images(image_directory / "t.csv") == [("0.jpg", 1, None), ("1.jpg", 2, None), ("2.jpg", 0, None)]


def test_headerless_table_with_extra_columns_is_rejected(image_directory):
    (image_directory / "t.csv").write_text("0.jpg,a,b,c\n")
    with pytest.raises(InputError, match="which column is which"):
        summarize_images(image_directory / "t.csv")


def test_box_table_rejects_unused_label_candidate(image_directory):
    (csv_path := image_directory / "t.csv").write_text("path,finding,x,y,w,h\n0.jpg,mass,1,1,2,2\n0.jpg,tube,5,5,2,2\n")
    with pytest.raises(InputError, match="'finding' could be one"):
        load_annotations(csv_path)


CELL_TEXT = st.text("07.-eé ,;|\"'#=NA", min_size=1, max_size=6).filter(lambda name: name == name.strip())


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "\ufeff", "Photos, spring; v2\n\n"]),
    st.permutations(range(3)),
)
def test_labels_and_groups_round_trip(image_directory, names, delimiter, preamble, order):
    labels = sorted({label for label, _ in names})
    rows = [(f"{index}.jpg", *pair) for index, pair in enumerate(names)]
    text = io.StringIO()
    shuffled = ([row[column] for column in order] for row in [("Path", "LABEL", "group"), *rows])
    csv.writer(text, delimiter=delimiter).writerows(shuffled)
    (image_directory / "t.csv").write_bytes((preamble + text.getvalue()).encode())
    entries = summarize_images(image_directory / "t.csv", ClassNames(labels))
    assert [(name, labels[label], group) for name, label, group in entries] == rows


TOKENS = ["path", "label", "group", "xmin,ymin,xmax,ymax", "sep=", "0.jpg", "mel", "1", "1e999", "..", "x" * 300]
FUZZED_TEXT = st.lists(st.sampled_from([*TOKENS, *',,,;\t|"\n\n\r\0/\\ (²']), max_size=25).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["", "path\n", "path,label,x\n", "path,xmin,ymin,xmax,ymax\n0.jpg,"]), FUZZED_TEXT)
def test_arbitrary_text_raises_only_input_error(image_directory, header, body):
    (csv_path := image_directory / "t.csv").write_bytes(text := (header + body).encode())
    with contextlib.suppress(InputError):
        assert all(
            group is None or group.encode() in text for _, _, group in summarize_images(csv_path) if '"' not in body
        )
    with contextlib.suppress(InputError):
        load_annotations(csv_path).read_annotation(image_directory / "0.jpg", (10, 10))
