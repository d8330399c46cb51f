import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from support.coco import evaluate_with_pycocotools, get_average_precision

from conceptrt.engine.data.annotation_classes import COCO_CLASS_IDS, VOC_CLASS_IDS
from conceptrt.engine.data.annotation_objects import IGNORE_INDEX, match_ground_truth, transform_boxes_to_original
from conceptrt.engine.data.classes import ClassNames
from conceptrt.engine.data.decoding import DecodedImage
from conceptrt.engine.data.ground_truth import load_annotations
from conceptrt.engine.data.image_record import ImageRecord
from conceptrt.engine.metrics.detection import DetectionScorer, match_detections
from conceptrt.export.errors import InputError

SIZE = (20, 40)
COCO_80 = list(COCO_CLASS_IDS)
COCO_91 = [{class_id: name for name, class_id in COCO_CLASS_IDS.items()}.get(index, "N/A") for index in range(91)]
VOC_21 = ["__background__", *VOC_CLASS_IDS]


def write_files(directory, files):
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content.astype(np.uint8)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def match_files(source, labels, image_paths=("a.jpg",), skipped=None, class_index=None, **options):
    """Match the ground truth at `source` to a model with `labels`, or with that many unlabeled classes."""
    classes = ClassNames([str(index) for index in range(labels)] if isinstance(labels, int) else labels)
    images = [ImageRecord.from_source(path, 0, class_index) for path in image_paths]
    on_skip = ({} if skipped is None else skipped).__setitem__
    return match_ground_truth(images, load_annotations(source), classes, on_skip, **options)


def build_image(record, size=SIZE, placement=(0, 5, 20, 15)):
    """By default, the image is halved and letterboxed in a 20 x 20 input."""
    return DecodedImage(record, np.zeros((20, 20, 3), np.uint8), size, placement)


def build_coco(categories, items):
    return {
        "images": [{"id": name, "file_name": f"{name}.jpg", "height": 20, "width": 40} for name in "ab"],
        "categories": [{"id": class_id, "name": name} for name, class_id in categories.items()],
        "annotations": [{"image_id": "a", "bbox": [4, 2, 12, 8]} | item for item in items],
    }


def build_voc(*names, difficult=0):
    box = "<bndbox><xmin>5</xmin><ymin>3</ymin><xmax>16</xmax><ymax>10</ymax></bndbox>"
    objects = (f"<object><name>{name}</name><difficult>{difficult}</difficult>{box}</object>" for name in names)
    return f"<annotation>{''.join(objects)}</annotation>"


def build_mask(*values):
    """Return a mask in which each of `values` fills four columns, from the left."""
    return np.tile(np.pad(np.repeat(values, 4), (0, SIZE[1] - 4 * len(values))), (SIZE[0], 1))


YOLO_LINE = "1 0.25 0.3 0.3 0.4\n"
DETECTION_SOURCES = {
    "coco": ("t.json", {"t.json": build_coco({"Cat": 4, "dog": 9}, [{"category_id": 9.0}])}),
    "voc": ("", {"Annotations/a.xml": build_voc("Dog"), "Annotations/b.xml": build_voc()}),
    "table": ("t.csv", {"t.csv": "file,class,x,y,w,h\na.jpg,dog,4,2,12,8\nb.jpg,,,,,"}),
    "bare labels": ("labels", {"labels/a.txt": YOLO_LINE}),
    "labels with a class list": ("labels", {"labels/a.txt": "0" + YOLO_LINE[1:], "labels/classes.txt": "dog\ncat\n"}),
    "labels below data.yaml": ("labels/val", {"labels/val/a.txt": "0" + YOLO_LINE[1:], "d.yml": "names: [dog, cat]"}),
    "ultralytics": (
        "data.yaml",
        {"labels/val/a.txt": YOLO_LINE, "data.yaml": "path: ../absent\nval: val.txt\nnames:\n  1: dog\n  0: cat"},
    ),
    "roboflow": ("", {"valid/labels/a.txt": YOLO_LINE, "data.yaml": "val: ../valid/images\nnc: 2\nnames: [cat, dog]"}),
    "root elsewhere": (
        "configs/d.yaml",
        {"pets/x/y/labels/a.txt": YOLO_LINE, "configs/d.yaml": "path: ../pets\nval: [x/y/images]\nnames: [cat, dog]"},
    ),
    "keypoints": (
        "d.yaml",
        {"labels/a.txt": YOLO_LINE.strip() + " .1 .1 .9 .9", "d.yaml": "kpt_shape: [2, 2]\nnames: [cat, dog]"},
    ),
}


@pytest.mark.parametrize("kind", DETECTION_SOURCES)
def test_formats_give_same_objects_and_empty_image(tmp_path, kind):
    source, files = DETECTION_SOURCES[kind]
    write_files(tmp_path, files)
    skipped = {}
    truth = match_files(tmp_path / source, ["cat", "dog"], ["p/a.jpg", "p/b.jpg", "other/c.jpg"], skipped)
    assert [truth.get_classes(image) for image in truth.images] == [{1}, set()]
    assert skipped == {"other/c.jpg": "it is not in the ground truth"}
    objects, no_objects = (truth.read_objects(build_image(image)) for image in truth.images)
    np.testing.assert_allclose([objects.boxes, objects.input_boxes], [[[4, 2, 16, 10]], [[2, 6, 8, 10]]])
    assert (objects.classes.tolist(), objects.rasterize_mask(0), no_objects.boxes.shape) == ([1], None, (0, 4))


def test_yolo_splits_with_equal_file_names_stay_apart(tmp_path):
    files = {"train/labels/1.txt": YOLO_LINE, "val/labels/2.txt": "0" + YOLO_LINE[1:], "d.yaml": "names: [no, 007]"}
    write_files(tmp_path, files)
    truth = match_files(tmp_path / "d.yaml", 2, [tmp_path / f"val/images/{number}.jpg" for number in (1, 2)])
    assert [truth.get_classes(image) for image in truth.images] == [set(), {0}]
    assert truth.mapping.class_names == ("no", "007")


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_yolo_split_without_labels_does_not_borrow_another_splits(layout, tmp_path):
    labels, images = (layout.format(kind=kind, split="val") for kind in ("labels", "images"))
    write_files(tmp_path, {f"{labels}/1.txt": YOLO_LINE, f"{images}/1.jpg": "", "d.yaml": "names: [cat, dog]"})
    with pytest.raises(InputError, match="None of the images is in the ground truth"):
        match_files(tmp_path / "d.yaml", 2, [tmp_path / layout.format(kind="images", split="test") / "1.jpg"])


def test_empty_class_list_is_rejected(tmp_path):
    write_files(tmp_path, {"a.txt": YOLO_LINE, "classes.txt": "\n"})
    with pytest.raises(InputError, match="names no class"):
        match_files(tmp_path, 2)


def test_crop_clips_input_boxes(tmp_path):
    write_files(tmp_path, {"a.xml": build_voc("cat", difficult="True")})
    truth = match_files(tmp_path, ["cat"])
    image = build_image(truth.images[0], placement=(-10, 0, 30, 20))
    objects = truth.read_objects(image)
    assert (objects.input_boxes.tolist(), objects.visible_fractions.tolist()) == ([[0, 2, 6, 10]], [0.5])
    assert transform_boxes_to_original(objects.input_boxes, image).tolist() == [[10, 2, 16, 10]]
    assert (objects.is_difficult.tolist(), objects.is_crowd.tolist()) == ([True], [False])


@pytest.mark.parametrize("categories", [COCO_CLASS_IDS, {"airplane": 5, "tv": 72, "toothbrush": 90}, {}], ids=len)
@pytest.mark.parametrize(
    ("labels", "expected"),
    [(COCO_80, [4, 62, 79]), (80, [4, 62, 79]), (90, [4, 71, 89]), (91, [5, 72, 90]), (COCO_91, [5, 72, 90])],
)
def test_coco_ids_match_each_numbering(tmp_path, categories, labels, expected):
    write_files(tmp_path, {"t.json": build_coco(categories, [{"category_id": class_id} for class_id in (5, 72, 90)])})
    truth = match_files(tmp_path / "t.json", labels)
    assert truth.read_objects(build_image(truth.images[0])).classes.tolist() == expected


@pytest.mark.parametrize(("labels", "expected"), [(COCO_80, [4, 60, 62]), (VOC_21, [1, 11, 20]), (20, [0, 10, 19])])
def test_voc_spellings_match(tmp_path, labels, expected):
    write_files(tmp_path, {"a.xml": build_voc("aeroplane", "diningtable", "tvmonitor")})
    truth = match_files(tmp_path, labels)
    assert truth.read_objects(build_image(truth.images[0])).classes.tolist() == expected


def test_classes_that_one_side_lacks_are_reported(tmp_path):
    write_files(tmp_path, {"t.json": build_coco({"cat": 1, "hen": 2}, [{"category_id": 1}, {"category_id": 2}])})
    mapping = match_files(tmp_path / "t.json", ["hen"]).mapping
    assert (mapping.class_indices, mapping.ignored_labels) == ({"hen": 0}, ("cat",))
    assert match_files(tmp_path / "t.json", ["hen", "fox", "cat"]).mapping.annotated_classes == {0, 2}


def test_yolo_index_is_not_read_as_numeric_label(tmp_path):
    write_files(tmp_path, {"a.txt": YOLO_LINE})
    assert match_files(tmp_path, ["1", "2"]).mapping.class_indices == {"1": 1}


MISMATCHES = {
    "lacks 'kitten', and the ground truth lacks 'cat'": ({"a.xml": build_voc("kitten", "dog")}, ["cat", "dog"], False),
    "no labels to match with 'cat', 'dog'": ({"a.xml": build_voc("cat", "dog")}, 2, False),
    "can't be paired by index": ({"a.txt": YOLO_LINE, "classes.txt": "cat\ndog"}, 5, False),
    "class index 7, but the model's last is 1": ({"a.txt": "7" + YOLO_LINE[1:]}, 2, False),
    "class 1 on line 1": ({"a.txt": YOLO_LINE, "d.yaml": "names: [cat]"}, 1, False),
    "no object of any": ({"a.txt": YOLO_LINE, "classes.txt": "cat\ndog"}, ["cat"], False),
    "None of the images": ({"z.txt": YOLO_LINE}, 2, False),
    "no mask or polygon": ({"a.txt": YOLO_LINE}, 2, True),
    "list of classes lacks": ({"a.png": build_mask(1, 2), "classes.txt": "a\nb"}, ["background", "a", "b"], True),
    "has no background": ({"a.png": build_mask(1), "classes.txt": "a\nb"}, ["background", "a", "b"], True),
    "have no label": ({"a.png": build_mask(255)}, ["background", "cat", "dog"], True),
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_mismatch_reports_cause(tmp_path, cause):
    files, labels, for_segmentation = MISMATCHES[cause]
    write_files(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        match_files(tmp_path, labels, for_segmentation=for_segmentation)


COLOR_MASK = np.dstack([build_mask(128, 0), build_mask(0, 64), build_mask(0, 0)])
CLASS_MAPS = {
    "binary, one output": ({"a.png": build_mask(255)}, 1, [0, 1, 1]),
    "binary, two outputs": ({"a.png": build_mask(1)}, ["other", "person"], [1, 0, 0]),
    "binary with void": ({"a.png": build_mask(1, 255)}, ["defect"], [0, -1, 1]),
    "indices": ({"a.png": build_mask(2, 255)}, 3, [2, -1, 0]),
    "only void": ({"a.png": build_mask(255), "b.png": build_mask(2), "c.png": build_mask(1, 2)}, 3, [-1, 0, 0]),
    "only class 1": ({"a.png": build_mask(1), "b.png": build_mask(2)}, 3, [1, 0, 0]),
    "high indices": (
        {"a.png": build_mask(140, 255), "b.png": build_mask(2), "c.png": build_mask(3)},
        150,
        [140, -1, 0],
    ),
    "class list": ({"a.png": build_mask(1, 2), "classes.txt": "road\nsky\ncar"}, ["car", "sky", "road"], [1, 0, 2]),
    "voc": ({"SegmentationClass/a.png": build_mask(8, 15)}, VOC_21, [8, 15, 0]),
    "voc, one class": ({"SegmentationClass/a.png": build_mask(8, 15)}, ["background", "person"], [0, 1, 0]),
    "voc layout": ({"SegmentationClass/a.png": build_mask(2, 1)}, ["soil", "crop", "weed"], [2, 1, 0]),
    "cvat colors": (
        {"SegmentationClass/a.png": COLOR_MASK, "labelmap.txt": "# x\nbackground:0,0,0::\nb:0,64,0::\na:128,0,0::"},
        ["background", "a", "b"],
        [1, 2, 0],
    ),
    "yolo polygons": (
        {"a.txt": "0 0 0 .2 0 .2 1 0 1\n1 0 0 .1 0 .1 1 0 1", "classes.txt": "a\nb"},
        ["a", "b"],
        [1, 0, 2],
    ),
    "box among polygons": ({"a.txt": "1 0 0 .1 0 .1 1 0 1\n1 .15 .5 .1 1"}, 3, [1, -1, 0]),
}


@pytest.mark.parametrize("kind", CLASS_MAPS)
def test_class_map_has_model_classes(tmp_path, kind):
    files, labels, expected = CLASS_MAPS[kind]
    write_files(tmp_path, files)
    truth = match_files(tmp_path, labels, ["p/a.jpg", "q/b.jpg"], for_segmentation=True)
    image = build_image(truth.images[0])
    class_map = truth.read_class_map(image)
    np.testing.assert_array_equal(class_map, np.tile(np.repeat(expected, [4, 4, 32]), (20, 1)))
    expected_input_map = np.pad(class_map[::2, ::2], [(5, 5), (0, 0)], constant_values=IGNORE_INDEX)
    np.testing.assert_array_equal(truth.read_input_class_map(image), expected_input_map)


def test_unlabeled_mask_takes_class_of_image(tmp_path):
    write_files(tmp_path, {"a.png": build_mask(255, 0, 255, 255)})
    truth = match_files(tmp_path, ["cat", "dog", "hen"], class_index=2)
    objects = truth.read_objects(build_image(truth.images[0]))
    assert (objects.classes.tolist(), truth.mapping.annotated_classes) == ([2, 2], {2})
    np.testing.assert_array_equal(
        [objects.rasterize_mask(0), objects.rasterize_mask(1)], [build_mask(0, 0, 1, 1), build_mask(1)]
    )


def test_segmentation_skips_voc_image_without_mask(tmp_path):
    write_files(tmp_path, {"SegmentationClass/a.png": build_mask(8), "Annotations/b.xml": build_voc("cat")})
    skipped = {}
    truth = match_files(tmp_path, VOC_21, ["a.jpg", "b.jpg"], skipped, for_segmentation=True)
    assert [truth.get_classes(image) for image in truth.images] == [{8}]
    assert skipped == {"b.jpg": "its ground truth has boxes but no mask"}


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.floats(0, 1))
def test_crowd_mask_agrees_with_pycocotools(tmp_path_factory, seed, density):
    directory, mask = tmp_path_factory.getbasetemp(), np.random.default_rng(seed).random(SIZE) < density
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    item = {"category_id": 1, "iscrowd": 1, "segmentation": rle | {"counts": rle["counts"].decode()}}
    write_files(directory, {"crowd.json": build_coco({"cat": 1}, [item])})
    truth = match_files(directory / "crowd.json", 2, for_segmentation=True)
    image = build_image(truth.images[0])
    assert truth.read_objects(image).is_crowd.tolist() == [True]
    np.testing.assert_array_equal(truth.read_class_map(image), mask)


@pytest.mark.real
@pytest.mark.parametrize("split", ["val2017", "train2017"])
def test_average_precision_on_coco_agrees_with_pycocotools(data, split):
    """The detections are the file's own boxes, perturbed, so that they don't depend on the reader."""
    path = data / f"coco-160/annotations/instances_{split}.json"
    content, rng = json.loads(path.read_text()), np.random.default_rng(0)
    class_ids = sorted(category["id"] for category in content["categories"])
    assert {category["name"]: category["id"] for category in content["categories"]} == COCO_CLASS_IDS
    entries = sorted(content["images"], key=lambda entry: entry["id"])
    truth = match_files(path, 80, [data / "coco-160" / split / entry["file_name"] for entry in entries])
    scorer, results = DetectionScorer(80), []
    for entry, record in zip(entries, truth.images, strict=True):
        items = [item for item in content["annotations"] if item["image_id"] == entry["id"]] * 2
        boxes = np.reshape([item["bbox"] for item in items], (-1, 4))
        boxes = boxes + np.tile(boxes[:, 2:], 2) * rng.uniform(-0.3, 0.3, boxes.shape)
        classes = [class_ids.index(item["category_id"]) if rng.random() < 0.8 else 0 for item in items]
        scores = rng.random(len(items))
        for box, class_index, score in zip(boxes.tolist(), classes, scores, strict=True):
            results.append(
                {"image_id": entry["id"], "category_id": class_ids[class_index], "bbox": box, "score": score}
            )
        objects = truth.read_objects(build_image(record, (entry["height"], entry["width"])))
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        scorer.add_image(
            match_detections(corners, scores, classes, objects.boxes, objects.classes, objects.is_crowd), record.name
        )
    scores = scorer.compute_average_precision(rng)
    np.testing.assert_allclose(scores.values, get_average_precision(evaluate_with_pycocotools(content, results)))
    assert 0.2 < scores.mean_interval[0] < scores.mean < scores.mean_interval[1] < 0.8
