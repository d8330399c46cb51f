"""The class names of ground truth: the lists that data sets ship, and the classes of COCO and VOC."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...export.errors import InputError
from .annotation import parse_label
from .tables import MAX_TABLE_BYTES, read_text

_VOC_NAMES = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,pottedplant,"
    "sheep,sofa,train,tvmonitor"
)
# An empty name is an ID that COCO doesn't use.
_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,suitcase,"
    "frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,"
    "toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
VOC_CLASS_IDS = {name: class_id for class_id, name in enumerate(_VOC_NAMES.split(","), start=1)}
COCO_CLASS_IDS = {name: class_id for class_id, name in enumerate(_COCO_NAMES.split(","), start=1) if name}

_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "television": "tv",
    "hairdryer": "hairdrier",
    "doughnut": "donut",
    "mobilephone": "cellphone",
    "bg": "background",
    "unlabeled": "background",
    "unlabelled": "background",
}
_CLASS_LIST_NAMES = ("classes.txt", "class_names.txt", "obj.names", "labelmap.txt")


@dataclass(frozen=True)
class ClassList:
    """A data set's class names, by index and by the 24-bit RGB color that marks them in masks."""

    names: Mapping[int, str] = field(default_factory=dict)
    color_names: Mapping[int, str] = field(default_factory=dict)


def normalize_class_name(name: str) -> str:
    """Return one key for the usual spellings of a class, such as "tv/monitor", "tvmonitor" and "TV"."""
    key = re.sub(r"[\s_/-]", "", name.casefold())
    return _SYNONYMS.get(key, key)


def find_class_list(directories: Iterable[Path]) -> ClassList:
    """Read the first list of classes in `directories`, which has one name a line. It is empty if there is none."""
    paths = (directory / name for directory in directories for name in _CLASS_LIST_NAMES)
    path = next(filter(Path.is_file, paths), None)
    names, color_names = {}, {}
    for line in map(parse_label, read_text(path, MAX_TABLE_BYTES).splitlines() if path else []):
        # CVAT's labelmap.txt has lines such as "cat:128,0,0::".
        if match := re.fullmatch(r"([^#].*?):(\d+),(\d+),(\d+):.*", line):
            line = color_names[int(match[2]) << 16 | int(match[3]) << 8 | int(match[4])] = match[1]
        if line and not line.startswith("#"):
            names[len(names)] = line
    if path and not names:
        raise InputError(f"{path} names no class. Write one name on each line, or delete the file.")
    return ClassList(names, color_names)
