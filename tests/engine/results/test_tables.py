import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.demo import TAINTED_MODEL_PATH, WATERMARKED_CLASS, draw_labeled_scenes

from conceptrt.engine import InputError, Model, audit, explain, locate
from conceptrt.engine.results.tables import build_tables, encode_csv, write_tables


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


@pytest.fixture(scope="module")
def model():
    return Model(TAINTED_MODEL_PATH, device="cpu")


@pytest.fixture(scope="module")
def audit_result(model):
    small_settings = {"clusters": 4, "examples": 8, "random_sets": 3, "levels": [8]}
    return audit(
        model,
        [*draw_labeled_scenes(), (b"junk", WATERMARKED_CLASS)],
        classes=WATERMARKED_CLASS,
        settings=small_settings,
        full=True,
        tolerance=0.3,
    )


@pytest.fixture(scope="module")
def images():
    return [pixels for pixels, _ in draw_labeled_scenes(1, seed=3)]


def test_concepts_of_every_method_share_one_table(audit_result):
    rows, discovered = build_tables(audit_result)["concepts"], audit_result.ace.classes[0].concepts
    assert [(row["method"], row["concept"]) for row in rows] == [
        *(("regions", concept.name) for concept in discovered),
        *(("hint", concept.name) for concept in audit_result.hint.concepts),
    ]
    first = discovered[0]
    assert (rows[0]["class"], rows[0]["rank"], rows[0]["effect"]) == (WATERMARKED_CLASS, 1, first.effect)
    assert (rows[0]["removal_logit_drop"], rows[0]["f1"]) == (first.removal.logit_drop, first.neurons.f1)
    assert (rows[-1]["effect"], rows[-1]["f1"]) == (None, audit_result.hint.concepts[-1].f1)


def test_neurons_are_ranked_by_their_shapley_values(audit_result):
    concept = next(probe for probe in audit_result.hint.concepts if probe.shapley)
    rows = [row for row in build_tables(audit_result)["neurons"] if row["concept"] == concept.name]
    assert [row["shapley"] for row in rows] == sorted(concept.shapley, reverse=True)
    assert all(row["shapley"] == concept.shapley[row["neuron"]] for row in rows)
    assert {row["neuron"] for row in rows if row["responsible"]} == {neuron.index for neuron in concept.responsible}


def test_evidence_has_a_row_for_each_order_and_count(audit_result):
    rows = [row for row in build_tables(audit_result)["evidence"] if row["order"] == "reverse"]
    assert [row["sdc"] for row in rows] == audit_result.ace.classes[0].evidence.sdc.reverse
    assert [row["concepts"] for row in rows] == list(range(len(rows)))


def test_located_table_has_a_row_per_image(audit_result, model, images):
    located = locate(audit_result, images, concept="boat", model=model)
    assert list(build_tables(located)) == ["located"]
    for row, image in zip(build_tables(located)["located"], located.localization.located, strict=True):
        box = tuple(row[side] for side in ("left", "top", "right", "bottom"))
        assert (row["path"], row["peak"], box) == (image.path, image.peak, [*image.boxes, (None,) * 4][0])


def test_explanations_table_has_a_row_per_concept(audit_result, model, images):
    explained = explain(audit_result, images, model=model)
    logit_drops = [concept.push for image in explained.explanations for concept in image.concepts]
    assert [row["push"] for row in build_tables(explained)["explanations"]] == logit_drops


def test_write_tables_keeps_all_rows_and_columns(audit_result, tmp_path):
    files = write_tables(audit_result, tmp_path / "new")
    assert [file.name for file in files] == [
        "performance.csv",
        "concepts.csv",
        "neurons.csv",
        "evidence.csv",
        "skipped.csv",
    ]
    for file, rows in zip(files, build_tables(audit_result).values(), strict=True):
        assert [list(row) for row in parse_csv(file.read_bytes())] == [list(row) for row in rows]


def test_write_tables_rejects_a_file_as_directory(audit_result, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Can't write"):
        write_tables(audit_result, tmp_path / "file")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-cat", "@SUM(A1)", "\tx", "\r=1", "  =1", "＝1"])
def test_formula_is_escaped(text):
    assert parse_csv(encode_csv([{"label": text}])) == [{"label": f"'{text}"}]


def test_csv_has_bom_and_unquoted_numbers():
    content = encode_csv([{"effect": -0.25, "sign": -1, "label": "zèbre-1", "p": None}])
    assert content == '\ufeff"effect","sign","label","p"\r\n-0.25,-1,"zèbre-1",""\r\n'.encode()


@settings(derandomize=True, max_examples=100)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.floats(allow_nan=False))
def test_csv_round_trips_text_and_numbers(text, number):
    (row,) = parse_csv(encode_csv([{"text": text, "number": number}]))
    assert row["text"] in (text, f"'{text}")
    assert not row["text"].lstrip().startswith(("=", "+", "-", "@"))
    assert float(row["number"]) == number
