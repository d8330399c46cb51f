"""Copies and near-duplicates form groups, and distinct images don't."""

import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support.color_model import build_color_model, draw_labeled_color_scenes
from support.dicom import encode_dicom

from conceptrt.engine import PhotoTable
from conceptrt.engine.context import image_loader
from conceptrt.engine.context.pipeline_context import PipelineContext
from conceptrt.engine.data import neighbor_search
from conceptrt.engine.data.neighbor_search import find_neighbors
from conceptrt.engine.demos.scenes import draw_scene
from conceptrt.engine.pipeline.labeling import list_images_by_class


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def scenes():
    return [Image.fromarray(draw_scene("car", index, has_watermark=False, seed=7).pixels) for index in range(8)]


def encode_jpeg(image, quality=85):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def list_group_ids(model, source):
    loader = PipelineContext("test", model, {}).images
    return [record.group_id for record in loader.identify_images(loader.list_images(source))]


def get_partition(group_ids):
    return [group_ids.index(group_id) for group_id in group_ids]


EDITS = {
    "copy": lambda image: image.copy(),
    "re-encoded": lambda image: encode_jpeg(image, 60),
    "resized": lambda image: encode_jpeg(image.resize((120, 100))),
    "cropped": lambda image: encode_jpeg(image.crop((7, 2, 190, 184))),
    "brightened": lambda image: encode_jpeg(ImageEnhance.Brightness(image).enhance(1.1)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_image_joins_the_group_of_its_original(model, scenes, edit):
    assert get_partition(list_group_ids(model, [*scenes, *map(EDITS[edit], scenes)])) == [*range(8)] * 2


def test_clusters_larger_than_the_neighbor_count_are_joined(model, scenes):
    variants = [scenes[0], scenes[0].crop((6, 6, 192, 192))]
    copies = [encode_jpeg(image, quality) for image in variants for quality in range(70, 90)]
    assert get_partition(list_group_ids(model, [*copies, scenes[1]])) == [0] * 40 + [40]


def test_similar_images_stay_apart(model, scenes):
    shapes = [np.full((64, 64, 3), 200, np.uint8) for _ in range(6)]
    for offset, pixels in enumerate(shapes):
        pixels[20:40, 20 + 2 * offset : 40 + 2 * offset] = 30
    ramps = [np.tile(np.linspace(0, end, 64).astype(np.uint8), (64, 1)) for end in (200, 255)]
    defective = np.array(scenes[0])
    defective[20:30, 90:100] = 0
    images = [*(pixels for pixels, _ in draw_labeled_color_scenes(30, seed=3)), *shapes, *ramps, scenes[0], defective]
    assert len(set(list_group_ids(model, images))) == len(images)


def test_near_duplicates_unite_declared_groups_in_any_order(model, scenes):
    images = [scenes[0], scenes[1], encode_jpeg(scenes[1]), scenes[2], encode_jpeg(scenes[2]), scenes[3]]
    entries = [(image, "red", group) for image, group in zip(images, ["a", "a", "b", "b", None, "c"], strict=True)]
    group_ids = list_group_ids(model, entries)
    assert get_partition(group_ids) == [0, 0, 0, 0, 0, 5]
    assert list_group_ids(model, entries[::-1]) == group_ids[::-1]


def test_group_ids_agree_between_samples_of_a_large_set(model, scenes, monkeypatch):
    monkeypatch.setattr(image_loader, "_MAX_CANDIDATE_COUNT", 2)
    loader = PipelineContext("test", model, {}).images
    records = loader.list_images([*scenes, *map(encode_jpeg, scenes)])
    first, second = (loader.sample_unique_images(half) for half in (records[:8], records[8:]))
    assert {record.group_id for record in first} == {record.group_id for record in second}
    assert len({record.group_id for record in first}) == 8


def test_conflicting_labels_are_listed(model, scenes):
    entries = [(scenes[0], "red"), (encode_jpeg(scenes[0]), "blue"), (scenes[1], "red"), (scenes[1], "red")]
    context = PipelineContext("test", model, {})
    by_class = list_images_by_class(context, entries, check_accuracy=False)
    (conflict,) = context.images.list_label_conflicts([*by_class[0], *by_class[2]])
    assert [(record.name, record.class_index) for record in conflict] == [("image 0", 0), ("image 1", 2)]


def test_note_names_near_duplicates_that_fill_a_class(model, scenes):
    loader = PipelineContext("test", model, {}).images
    loader.sample_unique_images(loader.list_images([encode_jpeg(scenes[0], quality) for quality in range(80, 85)]))
    assert "5 images, such as image 0, are copies or near-duplicates" in loader.format_skipped_note()


@pytest.mark.parametrize("source_name", ["images.csv", "."])
def test_placeholder_patient_id_is_named_and_can_be_ignored(model, tmp_path, source_name):
    (tmp_path / "red").mkdir()
    for index in range(6):
        values = np.random.default_rng(index).integers(0, 4096, (32, 32), np.uint16)
        (tmp_path / f"red/{index}.dcm").write_bytes(encode_dicom(values, PatientID="0000"))
    (tmp_path / "images.csv").write_text("".join(f"red/{index}.dcm,red\n" for index in range(6)))
    source, loader = tmp_path / source_name, PipelineContext("test", model, {}).images
    loader.identify_images(loader.list_images(source))
    assert 'have one PatientID. If it is a placeholder, pass `group_column="none"`' in loader.format_skipped_note()
    for table, group_count in [(PhotoTable(source, group_column="none"), 6), (PhotoTable(tmp_path / "images.csv"), 1)]:
        reopened = PhotoTable.from_settings(table.file, table.to_settings(model.classes))
        assert len(set(list_group_ids(model, table))) == len(set(list_group_ids(model, reopened))) == group_count


def draw_unit_vectors(count, rng):
    vectors = rng.standard_normal((count, 36), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_neighbors_of_few_queries_match_brute_force():
    vectors, components = draw_unit_vectors(300, np.random.default_rng(0)), np.arange(300) // 3
    similarities = np.where(components[:, None] == components, -np.inf, vectors @ vectors.T)
    expected = {(row, column) for row in range(0, 300, 2) for column in np.argsort(-similarities[row])[:4].tolist()}
    assert set(map(tuple, find_neighbors(vectors, np.arange(0, 300, 2), components, 4, -1).tolist())) == expected


def test_forest_finds_close_pairs(monkeypatch):
    monkeypatch.setattr(neighbor_search, "_LEAF_SIZE", 128)
    rng, rows = np.random.default_rng(0), np.arange(2000)
    originals = draw_unit_vectors(1000, rng)
    vectors = np.concatenate([originals, 0.96 * originals + 0.28 * draw_unit_vectors(1000, rng)])
    pairs = find_neighbors(vectors, rows, rows, 2, 0.8)
    assert len(np.unique(pairs, axis=0)) == len(pairs) >= 1980
    assert (np.abs(pairs[:, 0] - pairs[:, 1]) == 1000).all()
