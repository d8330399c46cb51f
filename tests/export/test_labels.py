"""Label file parsing: common formats are read, and ambiguous input is rejected."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptrt.export import ModelError
from conceptrt.export.label_files import MAX_FILE_BYTES
from conceptrt.export.labels import load_imagenet_labels, read_labels

LABELS = ("cat", "hot dog", "tench, Tinca tinca")


@pytest.mark.parametrize(
    "text",
    [
        "cat\nhot dog\ntench, Tinca tinca",
        "\ufeffcat\r\n\r\n hot dog \r\ntench, Tinca tinca\r\n\r\n",
        'Label\ncat\nhot dog\n"tench, Tinca tinca"\n',
        "# my classes\ncat\nhot dog\ntench, Tinca tinca",
        'cat,hot dog,"tench, Tinca tinca"',
        '{"label2id": {"hot dog": "1", "cat": "0", "tench, Tinca tinca": "2"}}',
        ',label\n0,cat\n1,hot dog\n2,"tench, Tinca tinca"',
        "3: tench, Tinca tinca\n1: cat\n2: hot dog",
        'Our classes;\n;\nINDEX;NAME\n1;hot dog\n0;cat\n2;"tench, Tinca tinca"',
        '"id","label"\n"0","cat"\n"1","hot dog"\n"2","tench, Tinca tinca"',
        "name\tid\nhot dog\t1\ncat\t0\ntench, Tinca tinca\t2",
        'cat,0\n"tench, Tinca tinca",2\nhot dog,1',
        "index;notes;label\n1.0;a, b, c;hot dog\n0.0;;cat\n2.0;;tench, Tinca tinca",
        "n00000001 cat\nn00000002 hot dog\nn01440764",
        '["cat", "hot dog", "tench, Tinca tinca"]',
        '{"1": "hot dog", "0": "cat", "2": "tench, Tinca tinca"}',
        '{"hot dog": 1, "cat": 0, "tench, Tinca tinca": 2}',
        '{"id2label": {"0": "cat", "1": "hot dog", "2": "tench, Tinca tinca"}, "depth": 3}',
        '{"0": ["n00000001", "cat"], "1": ["n00000002", "hot dog"], "2": ["n01440764", "tench, Tinca tinca"]}',
        "path: ../pets\nnc: 3\nnames: [cat, hot dog, 'tench, Tinca tinca']",
        "# pets\ntrain: a\nnames:\n  1: hot dog  # sic\n  0: cat\n  2: tench, Tinca tinca\ndownload: |\n  names = 1",
        "names:\r\n- cat\r\n- hot dog\r\n- tench, Tinca tinca\r\nroboflow:\r\n  version: 2",
        "1.0e+00\thot\xa0dog\n0E+00\tcat\n2E+00\ttench, Tinca tinca",
        '// pets\n["cat", "hot\\u00a0dog", "tench, Tinca tinca"]',
        "label;notes\ncat;a\nhot dog;\ntench, Tinca tinca;b",
        "n00000001\tcat\nn00000002\thot dog\nn01440764",
        '{"nc": 3, "names": ["cat", "hot dog", "tench, Tinca tinca"]}',
        "{0: 'cat',\n 1: 'hot dog',\n 2: 'tench, Tinca tinca'}",
    ],
)
def test_common_label_formats_are_parsed(text, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode())
    assert read_labels(str(tmp_path / "labels"), 3).names == LABELS


@pytest.mark.parametrize(
    "names",
    [
        ("class", "name", "id"),
        ("30 mph", "10 mph", "20 mph"),
        ("2", "0", "1"),
        ("3 axle truck", "1 wheel unicycle", "2 wheel bike"),
        ("0 stars", "1 star", "2 stars"),
        ("stage:2", "stage:1", "stage:3"),
        ("2,5 mm", "0,5 mm", "1,5 mm"),
        ("1:100", "0:30", "2:15"),
        ("[other]", "'cat'", "[none]"),
    ],
)
def test_labels_resembling_headers_or_indices_are_preserved(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(str(tmp_path / "labels"), 3).names == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat\ndog", "3 classes, but .* has 2 labels"),
        (b"", "has 0 labels"),
        (b"0,cat\n1,dog\n5,hen", "gaps or repeats"),
        (b"id,name,label\n0,a,b\n1,c,d\n2,e,f", "several columns"),
        (b"index\n1\n0\n2", "missing or empty label column"),
        (b"1,dog\nn/a,cat\n2,hen", "but not 'n/a,cat'"),
        pytest.param(b"index,label" + b"," * 200 + b"\n0,a\n1,b\n2,c", "100 columns", id="too wide"),
        (b"0,\n1,\n2,", "empty label column"),
        (b"index,label\n0,\n1,\n2,", "class 0 has an empty label"),
        (b"index,label\n0,cat\n1,dog", "has 2 labels"),
        (b"1 dog\n0 cat\n2 hen", "could be indices or part of the labels"),
        (b"stage,2\nstage,1\nstage,3", "could be indices or part of the labels"),
        (b'{"0": 1, "1": 2, "2": 0}', "both sides are numbers"),
        (b'{"0": "cat", "1": "dog", "1": "cow", "2": "hen"}', "comes twice"),
        pytest.param(b"[" + b"0," * (MAX_FILE_BYTES // 2) + b"]", "over 4 MB", id="too large"),
        (b"val: a\nnc: 2\nnames: [cat, dog, hen]", "nc is 2, but it has 3 names"),
        (b"val: a\nnc: 3\nnames: pets.names", "no key 'names' with a list"),
        (b"names:\n  0: cat\n  1: dog\n  1: cow\n  2: hen", "gaps or repeats"),
        (b"val: a\nnc: 3\nnames: [cat, dog", "not valid YAML"),
        (b"classes = 3\ntrain = train.txt\nnames = obj.names", "configuration file"),
        (b"0\tcat\t40\n1\tdog\t12\n2\then\t7", "has a tab"),
        (b'{"cat": "dog"', "Can't read"),
        ("cat\ndog\nhen".encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_label_file_is_rejected(content, message, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_labels(str(tmp_path / "labels"), 3)


@pytest.mark.parametrize("text", ["names: [no, 007, 1.10]", "- no\n- 007\n- 1.10", "2: 1.10\n0: no\n1: 007"])
def test_yaml_scalars_keep_their_spelling(text, tmp_path):
    (tmp_path / "data.YML").write_text(text)
    assert read_labels(str(tmp_path / "data.YML"), 3).names == ("no", "007", "1.10")


def test_decomposed_accents_are_composed(tmp_path):
    (tmp_path / "labels.txt").write_bytes("cafe\u0301\ntea".encode())
    assert read_labels(str(tmp_path / "labels.txt"), 2).names == ("caf\xe9", "tea")


def test_yaml_without_names_is_rejected(tmp_path):
    (tmp_path / "data.yaml").write_text("train: a\nval: b\nnc: 3")
    with pytest.raises(ModelError, match="no key 'names'"):
        read_labels(str(tmp_path / "data.yaml"), 3)


def test_imagenet_labels_support_background_class():
    assert (load_imagenet_labels().names[340], load_imagenet_labels().synsets[340]) == ("zebra", "n02391049")
    assert read_labels("imagenet", 1001).names[341] == "zebra"


HYPOTHESIS_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)
WORDS = st.sampled_from(["0", "1", "2", "3", "1.5", "stage", "cat", "Ünï", "猫", "it's", '3"', "label", "(x)"])
NAMES = st.tuples(WORDS, st.sampled_from([" ", ":", "-", "_", ". ", ", ", ";"]), WORDS).map("".join) | WORDS
NAME_LISTS = st.lists(NAMES, min_size=2, max_size=4, unique=True)


@pytest.fixture(scope="module")
def parse_labels(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels"

    def write_and_read(text, class_count):
        path.write_bytes(text.encode())
        return list(read_labels(str(path), class_count).names)

    return write_and_read


@HYPOTHESIS_SETTINGS
@given(NAME_LISTS, st.sampled_from(",;\t"), st.randoms())
def test_csv_and_json_round_trip(parse_labels, labels, delimiter, random):
    rows = random.sample(list(enumerate(labels)), len(labels))
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("index", "label"), *rows])
    configs = labels, {"id2label": dict(rows)}, {"label2id": {label: str(index) for index, label in rows}}
    for text in (table.getvalue(), *map(json.dumps, configs)):
        assert parse_labels(text, len(labels)) == labels


@HYPOTHESIS_SETTINGS
@given(NAME_LISTS.filter(lambda labels: not all(set(label) & set(",;") for label in labels)))
def test_plain_lines_are_preserved_or_rejected(parse_labels, labels):
    try:
        actual = parse_labels("\n".join(labels), len(labels))
    except ModelError:
        return
    assert actual == labels


@HYPOTHESIS_SETTINGS
@given(st.lists(WORDS | st.sampled_from([*'\n\n\n,;\t|:"[]{}# ', "null", "index", "id2label"])), st.integers(2, 4))
def test_arbitrary_text_gives_class_count_labels_or_model_error(parse_labels, fragments, class_count):
    try:
        actual = parse_labels("".join(fragments), class_count)
    except ModelError:
        return
    assert len(actual) == class_count
    assert all(label.strip() for label in actual)
