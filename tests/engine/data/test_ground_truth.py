import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import points_in_poly

from conceptrt.engine.data.ground_truth import load_annotations
from conceptrt.export.errors import InputError

SIZE = (20, 30)
BOX = [4, 2, 14, 10]
MASK = np.zeros(SIZE, bool)
MASK[2:10, 4:14] = True


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    return path


def build_xml(name, box, size=SIZE):
    def format_box(corners):
        tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}</bndbox>"

    return (
        f"<annotation><size><width>{size[1]}</width><height>{size[0]}</height></size><object>"
        f"<part><name>head</name>{format_box([1, 1, 2, 2])}</part><name>{name}</name>{format_box(box)}"
        "</object></annotation>"
    )


def build_palette_image(values, palette=(0, 0, 0, *[128, 0, 0] * 254, 224, 224, 192)):
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(palette)
    return image


def build_coco_json(segmentation, size=SIZE):
    item = {"image_id": 7, "category_id": 3, "bbox": [4, 2, 10, 8], "segmentation": segmentation}
    images = [{"id": 7, "file_name": "a.jpg", "height": size[0], "width": size[1]}]
    return json.dumps({"images": images, "annotations": [item], "categories": [{"id": 3, "name": "cat"}]})


def build_cvat_xml(shapes, name="frames/a.jpg"):
    labels = "<meta><job><labels><label><name>cat</name></label></labels></job></meta>"
    return f'<annotations>{labels}<image name="{name}" width="30" height="20">{shapes}</image></annotations>'


CVAT_BOX = '<box label="cat" xtl="4.00" ytl="2" xbr="14" ybr="10"/><tag label="indoor"/>'
BOX_FILES = {
    "voc": ("a.xml", build_xml("cat", [5, 3, 14, 10])),
    "imagenet": ("n01/a.xml", build_xml("n01440764", [4, 2, 13, 9])),
    "xml of a larger image": ("a.XML", build_xml("cat", [9, 5, 28, 20], (40, 60))),
    "xml without a size": ("a.xml", build_xml("cat", [5, 3, 14, 10], (0, 0))),
    "corners": ("t.csv", "Boxes\nFile Name,x_min,y_min,x_max,y_max\nC:\\photos\\A.JPG,4,2,14,10\nb.jpg,,,,"),
    "extent": ("t.csv", "image;X;Y;W;H\na;4,0;2;10;8"),
    "numbered corners": ("t.tsv", "path\tx1\ty1\tx2\ty2\na.jpg\t4\t2\t14\t10"),
    "with the image's size": ("t.csv", "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,60,40,8,4,28,20"),
    "with the box's size": ("t.csv", "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,10,8,4,2,14,10"),
    "fractions": ("t.csv", f"ImageID,XMin,XMax,YMin,YMax\na,{4 / 30},{14 / 30},0.1,0.5"),
    "nih": ("t.csv", "Image Index,Finding Label,Bbox [x,y,w,h],,,\na.png,Mass,4.0,2,10,8,,,"),
    "center": ("t.csv", "img,class,x_center,y_center,w,h\na.jpg,cat,9,6,10,8"),
    "with both sizes": ("t.csv", "file,width,height,bbox_x,bbox_y,bbox_width,bbox_height\na.jpg,60,40,8,4,20,16"),
    "cvat file": ("t.xml", build_cvat_xml(CVAT_BOX)),
    "cvat directory": ("annotations.xml", build_cvat_xml(CVAT_BOX)),
    "yolo box": ("labels/a.txt", f"3 0.3 0.3 {1 / 3} 0.4\r\n\r\n" * 2),
    "coco boxes": ("t.json", build_coco_json([])),
}
MASK_FILES = {
    "one bit": ("a.png", MASK),
    "zero and one": ("a.png", MASK.astype(np.uint8)),
    "white": ("a_mask.png", MASK.astype(np.uint8) * 255),
    "sixteen bits": ("a.tif", MASK.astype(np.uint16) * 65535),
    "soft": ("a.png", np.where(MASK, 255 - 51 * np.eye(*SIZE), 51 * np.eye(*SIZE)).astype(np.uint8)),
    "larger": ("a.png", MASK.repeat(2, 0).repeat(2, 1)),
    "color": ("a.png", MASK[..., None] * np.uint8([200, 0, 9])),
    "alpha": ("a.png", np.dstack([np.full((*SIZE, 3), 90, np.uint8), MASK.astype(np.uint8) * 255])),
    "palette": ("a.png", build_palette_image(MASK * 8)),
    "white at 255": ("a.png", build_palette_image(MASK * 255, [0] * 765 + [255] * 3)),
    "polygon": ("t.json", build_coco_json([[4, 2, 14, 2, 14, 10, 4, 10]])),
    "flat polygon": ("t.json", build_coco_json([4, 2, 14, 2, 14, 10, 4, 10])),
    "yolo polygon": ("a.txt", f"0 {4 / 30} .1 {14 / 30} .1 {14 / 30} .5 {4 / 30} .5"),
    "cvat polygon": ("t.xml", build_cvat_xml('<polygon label="cat" points="4,2;14,2;14,10;4,10"/>')),
    "cvat rotated": ("t.xml", build_cvat_xml('<box label="cat" xtl="5" ytl="1" xbr="13" ybr="11" rotation="90"/>')),
    "cvat mask": ("t.xml", build_cvat_xml('<mask label="cat" rle="0, 80" left="4" top="2" width="10" height="8"/>')),
    "runs": ("t.json", build_coco_json({"size": SIZE, "counts": [82, *[8, 12] * 9, 8, 330]})),
    "compressed runs": ("t.json", build_coco_json({"size": SIZE, "counts": "b28<" + "0" * 17 + "n9"})),
}


def write_and_load(directory, name, content):
    path = write_file(directory / name, content)
    return load_annotations(path if path.stem == "t" else directory)


@pytest.mark.parametrize("kind", BOX_FILES | MASK_FILES)
def test_formats_give_same_box_and_mask(tmp_path, kind):
    annotations = write_and_load(tmp_path, *(BOX_FILES | MASK_FILES)[kind])
    annotation = annotations.read_annotation("photos/a.jpg", SIZE)
    np.testing.assert_allclose(annotation.boxes, [BOX])
    np.testing.assert_array_equal(annotation.mask, MASK if kind in MASK_FILES else None)
    assert annotation.void is None
    assert annotations.read_annotation("photos/b.jpg", SIZE) is None


VOC_VALUES = MASK * 8
VOC_VALUES[0], VOC_VALUES[15:, 20:] = 255, 12


@pytest.fixture
def voc_annotations(tmp_path):
    """Image a has a box file and a mask; image b has only the mask."""
    root = tmp_path / "VOCdevkit" / "VOC2012"
    write_file(root / "Annotations/a.xml", build_xml("cat", [5, 3, 14, 10]))
    for name in "ab":
        write_file(root / f"SegmentationClass/{name}.png", build_palette_image(VOC_VALUES))
    return load_annotations(tmp_path)


def test_voc_merges_boxes_masks_and_void(voc_annotations):
    cat = voc_annotations.read_annotation("a.jpg", SIZE, label_filter={"Cat"})
    assert (cat.boxes.tolist(), cat.labels) == ([BOX], ("cat",))
    np.testing.assert_array_equal([cat.mask, cat.void], [MASK, VOC_VALUES == 255])


def test_label_filter_selects_objects(voc_annotations):
    assert voc_annotations.read_annotation("b.jpg", SIZE).labels == ("cat", "dog")
    dog = voc_annotations.read_annotation("b.jpg", SIZE, label_filter=lambda label: label == "dog")
    assert dog.boxes.tolist() == [[20, 15, 30, 20]]
    assert voc_annotations.read_annotation("b.jpg", SIZE, label_filter=["bus"]) is None


def test_no_break_space_in_label_is_a_space(tmp_path):
    annotations = write_and_load(tmp_path, "a.xml", build_xml("potted\xa0plant", [5, 3, 14, 10]))
    assert annotations.read_annotation("a.jpg", SIZE, ["potted plant"]).labels == ("potted plant",)


def test_cub_gives_boxes_and_majority_mask(tmp_path):
    root = tmp_path / "CUB_200_2011"
    write_file(root / "images.txt", "9 001.Auk/a.jpg\r\n\r\n")
    write_file(root / "bounding_boxes.txt", "9 8.0 4.0 20.0 16.0\n")
    write_file(root / "images/001.Auk/a.jpg", np.zeros((40, 60), np.uint8))
    write_file(tmp_path / "segmentations/001.Auk/a.png", np.where(MASK, 153, 102).astype(np.uint8))
    annotation = load_annotations(root).read_annotation("smaller/a.jpg", SIZE)
    assert (annotation.boxes.tolist(), annotation.labels) == ([BOX], ("001.Auk",))
    np.testing.assert_array_equal(annotation.mask, MASK)


def load_box_table(directory, *names):
    return write_and_load(
        directory, "t.csv", "path,label,x,y,w,h\n" + "".join(f"{name},{name},1,1,5,5\n" for name in names)
    )


def test_images_match_by_longest_path_suffix(tmp_path):
    annotations = load_box_table(
        tmp_path, "x/cat/1.jpg", "y/cat/1.jpg", "dog/1.jpg", "dog/2.jpg", "3.jpg", "3.png", "3.png"
    )
    assert annotations.read_annotation("/p/y/cat/1.jpg", SIZE).labels == ("y/cat/1.jpg",)
    assert annotations.read_annotation("/p/dog/1.webp", SIZE).labels == ("dog/1.jpg",)
    assert annotations.read_annotation("/p/3.png", SIZE).labels == ("3.png", "3.png")
    assert "/p/cat/2.jpg" not in annotations


def test_image_does_not_match_entry_of_other_split(tmp_path):
    annotations = load_box_table(tmp_path, "train/images/1.jpg", "val/images/2.jpg")
    assert "/p/val/images/1.jpg" not in annotations
    assert "/p/copy/images/1.jpg" in annotations


def test_cvat_ellipse_rotates_clockwise(tmp_path):
    ellipse = '<ellipse label="cat" cx="15" cy="10" rx="10" ry="3" rotation="45"/>'
    mask = write_and_load(tmp_path, "t.xml", build_cvat_xml(ellipse)).read_annotation("a.jpg", SIZE).mask
    assert (mask[15, 20], mask[4, 20]) == (True, False)
    assert mask.sum() == pytest.approx(np.pi * 30, rel=0.06)


def test_ambiguous_image_match_is_rejected(tmp_path):
    annotations = load_box_table(tmp_path, "cat/1.jpg", "dog/1.jpg", "2.jpg")
    with pytest.raises(InputError, match=r"could be cat/1\.jpg or dog/1\.jpg"):
        annotations.read_annotation("/p/1.jpg", SIZE)


def test_two_images_matching_one_annotation_are_rejected(tmp_path):
    annotations = load_box_table(tmp_path, "cat/1.jpg", "dog/1.jpg", "2.jpg")
    assert "/p/cat/2.jpg" in annotations
    with pytest.raises(InputError, match="could describe"):
        annotations.read_annotation("/p/dog/2.jpg", SIZE)


NOISE = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
INVALID_FILES = {
    "entities": ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'),
    "not valid XML": ("a.xml", "<annotation>"),
    "rotated": ("a.xml", build_xml("cat", [5, 3, 14, 10], SIZE[::-1])),
    "outside the 30 x 20 image": ("t.csv", "path,x,y,w,h\na.jpg,40,2,5,5"),
    "line 2 .* no area": ("t.csv", "path,xmin,ymin,xmax,ymax\na.jpg,9,2,5,5"),
    "comma could be a decimal": ("t.csv", "path;x;y;w;h\na.jpg;1,234;2;5;5"),
    "point in 1.200": ("t.csv", "path;x;y;w;h\na.jpg;1;2;1.200;5"),
    "not a number": ("t.csv", "path,x,y,w,h\na.jpg,nan,2,5,5"),
    "needs the columns": ("t.csv", "path,x,y\na.jpg,1,2"),
    "not a COCO file": ("t.json", "[]"),
    "don't add up": ("t.json", build_coco_json({"size": SIZE, "counts": [5, 10**12]})),
    "colors": ("a.png", NOISE),
    "shades of gray": ("a.png", NOISE[..., 0]),
    "as an image": ("a.png", "text"),
    "CVAT for images": ("t.xml", '<annotations><track label="cat"><box frame="0"/></track></annotations>'),
    "describes one image": ("t.xml", build_xml("cat", [5, 3, 14, 10])),
    "line 2 .* confidences": ("a.txt", "0 .5 .5 .1 .1\n0 .5 .5 .1 .1 .9"),
    "fractions of the image's sides": ("a.txt", "0 9 6 10 8"),
    "no key 'names'": ("t.yaml", "train: images"),
    "no directory 'labels'": ("t.yaml", "names: [cat]"),
    "line 3 .* no label": ("t.csv", "path,label,x,y,w,h\na.jpg,cat,1,2,5,5\na.jpg,,1,2,5,5"),
    "no ground truth": ("notes.md", ""),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_annotation_reports_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        write_and_load(tmp_path, *INVALID_FILES[cause]).read_annotation("a.jpg", SIZE)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.integers(3, 9))
def test_polygon_covers_pixels_with_centers_inside(tmp_path_factory, seed, count):
    corners = np.random.default_rng(seed).uniform(-5, 35, (count, 2))
    annotations = write_and_load(tmp_path_factory.getbasetemp(), "t.json", build_coco_json([corners.ravel().tolist()]))
    centers = np.indices(SIZE)[::-1].reshape(2, -1).T + 0.5
    np.testing.assert_array_equal(
        annotations.read_annotation("a.jpg", SIZE).mask.ravel(), points_in_poly(centers, corners)
    )


@pytest.mark.real
@pytest.mark.parametrize(
    ("source", "image_subdirectory", "count"),
    [
        ("cub", "cub/images", 208),
        ("voc", "voc/VOC2012/JPEGImages", 77),
        ("coco/annotations/instances_val2017.json", "coco/val2017", 31),
        ("imagenet-val/boxes", "imagenet-val/val", 99),
        ("classes-boxes", "classes", 205),
    ],
)
def test_real_datasets_load_in_original_layout(data, source, image_subdirectory, count):
    annotations = load_annotations(data / source)
    loaded_annotations = []
    for path in filter(annotations.__contains__, (data / image_subdirectory).rglob("*.[jJ]*")):
        with Image.open(path) as image:
            loaded_annotations.append(annotations.read_annotation(path, image.size[::-1]))
    assert sum(annotation is not None for annotation in loaded_annotations) == count


@pytest.mark.real
def test_coco_mask_areas_match_declared_areas(data, tmp_path):
    content = json.loads((data / "coco/annotations/instances_val2017.json").read_text())
    images = {image["id"]: image for image in content["images"]}
    for item in content["annotations"]:
        image = images[item["image_id"]]
        annotations = write_and_load(tmp_path, "t.json", json.dumps({"images": [image], "annotations": [item]}))
        mask = annotations.read_annotation(image["file_name"], (image["height"], image["width"])).mask
        # A crowd annotation's declared area differs from that of its RLE mask.
        area = sum(item["segmentation"]["counts"][1::2]) if item["iscrowd"] else item["area"]
        assert mask.sum() == pytest.approx(area, rel=0.03, abs=12)
