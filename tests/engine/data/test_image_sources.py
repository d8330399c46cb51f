import os
from pathlib import Path

import numpy as np
import pytest

from conceptrt.engine import InputError
from conceptrt.engine.data.classes import ClassNames
from conceptrt.engine.data.image_sources import list_images

CLASSES = ClassNames(
    ["zebra", "garbage truck, dustcart", "crane", "crane", "Größe"],
    ["n02391049", "n03417042", "n02012849", "n03126707", "n00000001"],
)


def summarize_images(source, classes=CLASSES):
    skipped = {}
    records = list_images(source, classes, skipped.__setitem__)
    return [(Path(record.name).name, record.class_index, record.group) for record in records], skipped


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_listing_handles_nesting_symlinks_and_other_files(tmp_path):
    root = create_files(
        tmp_path / "set",
        "Zebra/A.JPG",
        "Zebra/deep/ü.webp",
        "Zebra/._A.JPG",
        "Zebra/notes.txt",
        "Zebra/x.dcm",
        "Zebra/1.2.840.7",
    )
    create_files(root, "Gro\u0308ße/b.png", "loose.png", ".git/c.png", "__MACOSX/Zebra/d.png", "docs/readme.md")
    (root / "1").symlink_to(create_files(tmp_path / "elsewhere", "e.tiff"))
    (root / "Zebra/deep/loop").symlink_to(root)
    records, skipped = summarize_images(root)
    assert sorted(records) == [
        ("1.2.840.7", 0, None),
        ("A.JPG", 0, None),
        ("b.png", 4, None),
        ("e.tiff", 1, None),
        ("x.dcm", 0, None),
        ("ü.webp", 0, None),
    ]
    assert sorted(name.rpartition("/")[2] for name in skipped) == ["loose.png", "notes.txt", "readme.md"]


def test_flat_directory_has_no_labels(tmp_path):
    assert summarize_images(create_files(tmp_path, "a.jpg", "more/b.jpg"))[0] == [
        ("a.jpg", None, None),
        ("b.jpg", None, None),
    ]


def test_misspelled_class_directory_is_rejected(tmp_path):
    create_files(tmp_path, "zebra/a.jpg", "dustcar/b.jpg")
    with pytest.raises(InputError, match=r"dustcar doesn't name a class.*'dustcart'"):
        summarize_images(tmp_path)


def test_directory_names_are_ignored_without_classes(tmp_path):
    create_files(tmp_path, "zebra/a.jpg", "dustcar/b.jpg")
    assert len(summarize_images(tmp_path, None)[0]) == 2


def test_non_unicode_file_name_is_escaped(tmp_path):
    create_files(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert summarize_images(tmp_path)[0][0][0].encode() == rb"caf\xe9.jpg"


@pytest.mark.parametrize(
    "text",
    [
        "path,label,group\nx/a.jpg,zebra,p1\nb.jpg,1,\n",
        "\ufeffMy photos\r\n\r\nPatient ID;Class;File\r\np1;ZEBRA;x\\a.jpg\r\n;;\r\n;dustcart;b.jpg\r\n",
        "x/a.jpg,zebra,p1\nb.jpg,1,\n",
    ],
)
def test_csv_dialects_give_same_images(tmp_path, text):
    (csv_path := create_files(tmp_path, "x/a.jpg") / "LIST.CSV").write_bytes(text.encode())
    assert summarize_images(csv_path)[0] == [("a.jpg", 0, "p1"), ("b.jpg", 1, None)]
    assert list_images(csv_path, CLASSES, print)[0].source == tmp_path / "x/a.jpg"


@pytest.mark.parametrize(("row", "message"), [("b.jpg,horse", "line 3.*no class 'horse'"), ("b.jpg,", "has no label")])
def test_invalid_csv_label_is_reported(tmp_path, row, message):
    (csv_path := create_files(tmp_path, "a.jpg") / "list.csv").write_text(f"path,label\na.jpg,zebra\n{row}\n")
    with pytest.raises(InputError, match=message):
        summarize_images(csv_path)


def test_in_memory_sources_are_listed():
    pixels = np.zeros((4, 4, 3), np.uint8)
    assert summarize_images({"zebra": [pixels], 1: pixels[None]})[0] == [("image 0", 0, None), ("image 1", 1, None)]
    assert summarize_images([(pixels, "zebra", 7)])[0] == [("image 0", 0, "7")]


def test_unsupported_source_type_is_rejected():
    with pytest.raises(InputError, match="Image 0 is a float"):
        summarize_images([1.5])
