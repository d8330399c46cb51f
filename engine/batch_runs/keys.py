"""Cache keys of tasks: hashes of all inputs that a task's result depends on."""

import hashlib
import json
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from ..data.classes import ClassNames
from ..data.directories import list_visible_entries
from ..data.image_record import ImageRecord, compute_content_digest
from ..data.image_sources import list_images
from ..data.image_table import PhotoTable, to_image_table
from ..report.result import load
from ..results.storage import is_run_directory
from ..runtime.threads import map_parallel
from .plan import SURVEY_KINDS
from .tasks import Task


class TaskHasher:
    """Computes cache keys from file names and contents, not paths, so a moved project isn't recomputed.

    An instance rereads a file only if its size or timestamps have changed. `on_image` is called after each
    image is hashed. `encoder_digests` has the hash of each encoder that a task names.
    """

    def __init__(
        self,
        classes_by_model: Mapping[str, ClassNames],
        encoder_digests: Mapping[str | Path, str],
        on_image: Callable[[], None],
    ) -> None:
        self._classes_by_model, self._on_image = classes_by_model, on_image
        self._encoder_digests = encoder_digests
        self.image_counts: dict[Path | PhotoTable, int] = {}
        self._digest_cache: dict[tuple[object, ...], str] = {}

    def compute_key(self, task: Task) -> str:
        """Return the cache key of `task`, or raise InputError if its images can't be listed."""
        options, classes = dict(task.analysis.options), self._classes_by_model[task.model.name]
        if "random" in options:
            options["random"] = self._hash_images(options["random"], None)
        for key in ("hierarchy", "gates", "vocabulary"):
            if isinstance(options.get(key), Path):
                options[key] = self._hash_file(ImageRecord.from_source(options[key], 0))
        if "encoder" in options:
            options["encoder"] = self._encoder_digests[options["encoder"]]
        if task.analysis.kind in SURVEY_KINDS and (table := to_image_table(task.image_source)):
            options["columns"] = self._hash_file(ImageRecord.from_source(table.file, 0))  # slices use all of them
        if "truth" in options:
            options["truth"] = self._hash_tree(options["truth"])
        if task.analysis.kind == "tcav":
            options["concepts"] = self._hash_concepts(options["concepts"])
        version = metadata.version("conceptrt")
        inputs = [version, task.model_fingerprint, task.model.precision, task.layer, task.seed, task.device]
        return _hash_json([*inputs, task.analysis.kind, options, self._hash_images(task.image_source, classes)])

    def _hash_images(self, source: Path | PhotoTable, classes: ClassNames | None) -> str:
        skipped: dict[str, str] = {}
        images = list_images(source, classes, skipped.__setitem__)
        self.image_counts[source] = len(images)
        entries = [ascii((Path(name).name, reason)) for name, reason in skipped.items()]
        for image, digest in zip(images, map_parallel(self._hash_file, images), strict=True):
            labels = image.class_index, image.target_values
            entries.append(ascii((Path(image.name).name, labels, image.group, image.uses_patient_id, digest)))
            self._on_image()
        return _hash_json(sorted(entries))

    def _hash_tree(self, source: Path) -> str:
        """Hash the relative paths and contents of all files under `source`, a file or a directory."""
        files = sorted(path for path in (source, *source.rglob("*")) if path.is_file())
        digests = map_parallel(lambda file: self._hash_file(ImageRecord.from_source(file, 0)), files)
        return _hash_json(
            [ascii((file.relative_to(source).as_posix(), digest)) for file, digest in zip(files, digests, strict=True)]
        )

    def _hash_concepts(self, source: Path) -> Any:
        """Return JSON-serializable data that identifies the concepts of a run or a concept directory."""
        if is_run_directory(source):
            run = load(source)
            fields = run.model_dump(mode="json", include={"ace"}), run.provenance.settings.get("ace")
            return fields, {key: compute_content_digest(data) for key, data in (run.arrays | run.pictures).items()}
        return {path.name: self._hash_images(path, None) for path in list_visible_entries(source) if path.is_dir()}

    def _hash_file(self, file: ImageRecord) -> str:
        assert isinstance(file.source, Path)
        try:
            stat = file.source.stat()
            signature = file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            if signature not in self._digest_cache:
                self._digest_cache[signature] = compute_content_digest(file.read_content())
            return self._digest_cache[signature]
        except OSError, ValueError:
            return "unreadable"


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
