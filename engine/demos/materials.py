"""The demo's models and scenes as files, written without overwriting any other file."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from PIL import Image

from ...export.files import DirectoryWriter, FileSignature, check_replaceable, translate_write_errors
from ..data.image_record import compute_content_digest
from ..runtime.threads import map_parallel
from .scenes import HIERARCHY, Scene

TAINTED_MODEL_PATH = Path(__file__).with_name("tainted.onnx")
CLEAN_MODEL_PATH = Path(__file__).with_name("clean.onnx")
IMAGE_DIRECTORY, BOXES_FILE = "photos", "boxes.csv"

_MANIFEST_FILE = ".conceptrt-demo"  # the digest of every file that the demo wrote, one per line


def encode_scenes(scenes: Sequence[Scene]) -> dict[str, bytes]:
    """Return each scene's PNG bytes by its relative path, such as "boat/boat-000.png"."""
    return dict(zip(_build_file_names(scenes), map_parallel(_encode_png, scenes), strict=True))


def write_demo_files(directory: Path, scenes: Sequence[Scene]) -> None:
    """Write the files of `encode_demo_files` under `directory`."""
    write_tracked_files(directory, encode_demo_files(scenes))


def encode_demo_files(scenes: Sequence[Scene]) -> dict[str, bytes]:
    """Return the inputs of the other commands: class directories, hierarchy, boxes and both models."""
    table = io.StringIO()
    rows = [
        (f"{IMAGE_DIRECTORY}/{name}", scene.class_name, *scene.box)
        for name, scene in zip(_build_file_names(scenes), scenes, strict=True)
    ]
    csv.writer(table, lineterminator="\n").writerows([("path", "label", "xmin", "ymin", "xmax", "ymax"), *rows])
    files = {f"{IMAGE_DIRECTORY}/{name}": content for name, content in encode_scenes(scenes).items()}
    files[BOXES_FILE] = table.getvalue().encode()
    files["hierarchy.yaml"] = yaml.safe_dump(HIERARCHY, default_flow_style=None, sort_keys=False).encode()
    return files | {path.name: path.read_bytes() for path in (TAINTED_MODEL_PATH, CLEAN_MODEL_PATH)}


def write_tracked_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Apply `stage_tracked_files` to `directory`, and commit."""
    with DirectoryWriter(directory) as writer:
        stage_tracked_files(writer, files)
        writer.commit()


def stage_tracked_files(writer: DirectoryWriter, files: Mapping[str, bytes]) -> None:
    """Stage `files`, and a manifest of their digests.

    Raise InputError and write nothing if a file would be replaced that no earlier call wrote, or that has
    been modified since.
    """
    directory, manifest_path = writer.directory, writer.directory / _MANIFEST_FILE
    digests = {compute_content_digest(content).encode() for content in files.values()}
    with translate_write_errors(directory):
        recorded_digests = set(manifest_path.read_bytes().split()) if manifest_path.exists() else set()
        demo_digests = recorded_digests | digests
        kind = FileSignature(
            "the demo, or has changed since",
            lambda path: compute_content_digest(path.read_bytes()).encode() in demo_digests,
        )
        check_replaceable(directory, dict.fromkeys(files, kind))
    for name, content in {**files, _MANIFEST_FILE: b"".join(digest + b"\n" for digest in sorted(demo_digests))}.items():
        writer.stage_bytes(name, content)


def _build_file_names(scenes: Sequence[Scene]) -> list[str]:
    counts: Counter[str] = Counter()
    names = []
    for scene in scenes:
        names.append(f"{scene.class_name}/{scene.class_name}-{counts[scene.class_name]:03}.png")
        counts[scene.class_name] += 1
    return names


def _encode_png(scene: Scene) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(scene.pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()
