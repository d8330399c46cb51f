"""The layouts of public data sets and labeling tools, sets of labels, and regression targets."""

import json
import math

import numpy as np
import pytest
from PIL import Image
from support.color_model import build_color_model

from conceptrt.engine import InputError, PhotoTable
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data.classes import ClassNames
from conceptrt.engine.data.image_sources import list_images

NAMES = ["crack", "rust spot", "dent"]
SOFTMAX, MULTILABEL = ClassNames(NAMES), ClassNames(NAMES, head="multilabel")
REGRESSION = ClassNames(["length", "mass"], head="linear")


@pytest.fixture
def write_table(tmp_path):
    def write_files(text, name="table.csv", images=("a.jpg", "b.jpg", "c.jpg")):
        for image in images:
            (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / image).touch()
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_files


def read_labels(source, classes=SOFTMAX):
    skipped = {}
    records = list_images(source, classes, skipped.__setitem__)
    return [(record.source.stem, record.class_index) for record in records], sorted(skipped.values())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.csv", "filename, Dent, Crack, rust_spot\na.jpg, 0, 1, 0\nb.jpg, 0, 0, 1\nc.jpg, 1, 0, 0\n"),
        ("table.csv", "path;crack;rust spot;dent\na.jpg;1,0;;0,0\nb.jpg;FALSE;TRUE;FALSE\nc.jpg;;;1.00E+00\n"),
        ("val.txt", "a.jpg 0\n\nb.jpg   1\nc.jpg 2"),
        ("val.txt", "a.jpg crack\nb.jpg rust spot\nc.jpg dent\n"),
        ("rows.jsonl", "\n".join(json.dumps({"image": f"{n}.jpg", "label": i}) for i, n in enumerate("abc"))),
    ],
)
def test_layouts_give_the_same_labels(write_table, name, text):
    table = PhotoTable(write_table(text, name))
    for source in (table, PhotoTable.from_settings(table.file, table.to_settings(SOFTMAX))):
        assert read_labels(source) == ([("a", 0), ("b", 1), ("c", 2)], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "filename,crack,dent\na.jpg,0,1\nb.jpg,1,0\n"),
        ("metadata.csv", "file_name,label\na.jpg,dent\nb.jpg,crack\n"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "label": "dent"}\n{"label": ["crack"], "file_name": "b.jpg"}'),
    ],
)
def test_directory_is_labeled_by_its_metadata_file(write_table, name, text):
    assert read_labels(write_table(text, name).parent) == ([("a", 2), ("b", 0)], [f"{name} doesn't list it"])


def test_class_directories_outrank_metadata_without_labels(write_table):
    path = write_table("file_name,text\ndent/a.jpg,a door\n", "metadata.csv", ["dent/a.jpg"])
    assert read_labels(path.parent)[0] == [("a", 2)]


SET_TABLES = [
    "path,crack,rust spot,dent\na.jpg,1,0,1\nb.jpg,0,1,0\nc.jpg,0,0,0\n",
    "path,label\na.jpg,crack|dent\nb.jpg,rust spot\nc.jpg,No Finding\n",
    'path,label\na.jpg,"Crack, Dent"\nb.jpg,rust spot\nc.jpg,\n',
    "path,label\na.jpg,\"['crack', 'dent']\"\nb.jpg,['rust spot']\nc.jpg,[]\n",
    "path,label\na.jpg,crack\na.jpg,dent\nb.jpg,\nb.jpg,1\nc.jpg,\n",
]


@pytest.mark.parametrize("text", SET_TABLES)
def test_multilabel_images_have_a_record_for_each_label(write_table, text):
    records = list_images(write_table(text), MULTILABEL, print)
    assert [(record.source.stem, record.class_index, record.class_indices) for record in records] == [
        ("a", 0, {0, 2}),
        ("a", 2, {0, 2}),
        ("b", 1, {1}),
        ("c", None, set()),
    ]


def test_single_label_model_skips_other_rows(write_table):
    labels, reasons = read_labels(write_table(SET_TABLES[0] + "d.jpg,1,-1,0\n"))
    assert labels == [("b", 1)]
    assert [reason.split()[-1] for reason in reasons] == ["classes", "one", "(-1)"]


def test_indicator_column_names_its_class_not_an_index(write_table):
    table = PhotoTable(write_table("path,sick\na.jpg,1\nb.jpg,0\nc.jpg,\n"), label_column="sick")
    assert read_labels(table, ClassNames(["sick", "healthy"]))[0] == [("a", 0), ("b", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.jpg,crack|hole\n", "line 2: .*no class 'hole'"),
        ("path,crack,dent\na.jpg,1,0\nb.jpg,0,1\nc.jpg,0,2\n", "line 4: .*'dent' is '2'"),
        ("path,crack,dent\na.jpg,1,0.2\nb.jpg,0,0.7\n", "line 2: .*'dent' is '0.2'"),
        ('path,label\na.jpg,"1,0"\n', "no class '1,0'"),
        ("a.jpg 0\nb.jpg\n", "line 2 is not an image and its label"),
    ],
)
def test_invalid_label_is_reported(write_table, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_table(text), MULTILABEL)


def test_in_memory_label_sets_are_read():
    labels = [np.array([1.0, 0.0, 1.0]), {"crack", "dent"}, ["dent", 0]]
    records = list_images([(b"", label) for label in labels], MULTILABEL, print)
    assert [record.class_indices for record in records] == [{0, 2}] * 6


def test_copies_in_class_directories_share_their_labels(tmp_path):
    for name, seed in [("red/1.png", 0), ("blue/2.png", 0), ("blue/3.png", 1)]:
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    model = build_color_model(tmp_path)
    model.classes = ClassNames(["red", "yellow", "blue"], head="multilabel")
    loader = PipelineContext("test", model, {}).images
    records = loader.identify_images(loader.list_images(tmp_path / "images"))
    assert [record.class_indices for record in records] == [{0, 2}, {2}, {0, 2}]
    assert loader.list_label_conflicts(records) == []


@pytest.mark.parametrize(("header", "label_column"), [("Mass (kg);Length", None), ("m;l", "l, m")])
def test_regression_targets_follow_the_outputs(write_table, header, label_column):
    path, skipped = write_table(f"path;{header}\na.jpg;2,5;-1e2\nb.jpg;n/a;3\nc.jpg;;\n"), {}
    records = list_images(PhotoTable(path, label_column=label_column), REGRESSION, skipped.__setitem__)
    assert [record.class_index for record in records] == [0, 1, 0]
    np.testing.assert_equal([record.target_values for record in records], [(-100, 2.5), (-100, 2.5), (3, math.nan)])
    assert list(skipped.values()) == ["it has no target value"]


def test_point_that_could_separate_thousands_is_rejected(write_table):
    with pytest.raises(InputError, match=r"'2\.500', where the point could be"):
        read_labels(write_table("path;mass\na.jpg;2.500\nb.jpg;12,5\n"), REGRESSION)


def test_unnamed_regression_output_needs_its_column(write_table):
    path, classes = write_table("path,age\na.jpg,31\nb.jpg,4.5\n"), ClassNames(["0"], head="linear")
    with pytest.raises(InputError, match="label could be in 'age'"):
        list_images(path, classes, print)
    records = list_images(PhotoTable(path, label_column="age"), classes, print)
    assert [record.target_values for record in records] == [(31,), (4.5,)]


@pytest.mark.parametrize(
    ("template", "group_column", "group_count"),
    [
        ("train/Subject_{}/scan{}.jpg", None, 6),
        ("train/Subject_{}/scan{}.jpg", "none", 0),
        ("train/door{}/scan{}.jpg", None, 0),
        ("train/door{}/scan{}.jpg", "directory 2", 6),
    ],
)
def test_groups_are_read_from_paths(write_table, template, group_column, group_count):
    paths = [template.format(index // 2, index % 2) for index in range(12)]
    path = write_table("path,label,Age\n" + "".join(f"{p},dent,{i // 2}\n" for i, p in enumerate(paths)), images=paths)
    table = PhotoTable(path, group_column=group_column)
    for source in (table, PhotoTable.from_settings(path, table.to_settings(SOFTMAX))):
        groups = [record.group for record in list_images(source, SOFTMAX, print)]
        assert len(set(groups) - {None}) == group_count
        assert groups[::2] == groups[1::2]


@pytest.mark.parametrize(
    ("heading", "template", "value_count", "is_identifier"),
    [
        ("hospital", "St {}", 6, False),
        ("camera", "cam{}", 8, False),
        ("Patient Age", "{}", 60, False),
        ("lesion type", "t{}", 7, False),
        ("is_valid", "{}", 2, False),
        ("ScanID", "{}", 3, True),
        ("wafer", "W{}", 12, True),
        ("animal", "{}", 40, True),
    ],
)
def test_only_a_plausible_identifier_needs_group_column(write_table, heading, template, value_count, is_identifier):
    rows = "".join(f"a.jpg,dent,{template.format(index % value_count)}\n" for index in range(200))
    path = write_table(f"path,label,{heading}\n{rows}")
    if is_identifier:
        with pytest.raises(InputError, match="`group_column`"):
            read_labels(path)
    else:
        assert len(read_labels(path)[0]) == 200


def test_server_paths_match_by_their_last_directories(write_table, tmp_path):
    text = "image,label\nD:\\upload\\x\\a.jpg,dent\nhttps://host.invalid/y/a.jpg,crack\n/srv/b.jpg,dent\n"
    names = ["local/x/a.jpg", "local/y/a.jpg", "local/b.jpg"]
    table = PhotoTable(write_table(text, images=names), photo_folder=tmp_path / "local")
    assert [record.source for record in list_images(table, SOFTMAX, print)] == [tmp_path / name for name in names]


def test_missing_file_never_takes_the_image_of_another_row(write_table, tmp_path):
    path = write_table("path,label\nx/a.jpg,dent\ny/a.jpg,crack\n", images=["x/a.jpg"])
    assert list_images(PhotoTable(path, photo_folder=tmp_path), SOFTMAX, print)[1].source == tmp_path / "y/a.jpg"
    path.write_text("path,label\n/srv/1/a.jpg,dent\n/srv/2/a.jpg,crack\n")
    with pytest.raises(InputError, match="both match"):
        read_labels(PhotoTable(path, photo_folder=tmp_path))
