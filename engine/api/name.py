"""Naming of a run's concepts and top neurons with an image–text encoder."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..naming.embeddings import check_embeddable
from ..naming.encoder import EncoderSource, resolve_encoder
from ..naming.vocabulary import VocabularySource, load_vocabulary
from ..naming.words import add_words
from ..pipeline.run_loading import RunSource, load_model, load_run
from ..report.result import Result
from ..results.run_writer import open_run
from ..results.storage import resolve_run_directory


def name(
    run: RunSource,
    *,
    encoder: EncoderSource | None = None,
    vocabulary: VocabularySource | None = None,
    photos: ImageSource | None = None,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Return `run` with `words` for each concept, slice and top neuron. If `run` is a directory, save it there.

    Parameters
    ----------
    run
        The result of `audit`, `evaluate`, `ace` or `hint`, or its directory.
    encoder
        An image–text model: its name on Hugging Face, its directory, or a directory from `export_encoder`.
        By default the one that named the run before, or else SigLIP, which is then downloaded.
    vocabulary
        A file with a word or phrase on each line, or a list of them. By default the general vocabulary.
    photos
        For a run of `hint`, which stores no images: the current location of its images, if they have moved.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    # The lock is taken before the run is read, so that no other command's save is lost.
    with nullcontext() if isinstance(run, Result) else open_run(resolve_run_directory(Path(run)), None) as writer:
        result, words = load_run(run), load_vocabulary(vocabulary)
        with PipelineContext("name", load_model(result, model, controls, device), controls) as context:
            check_embeddable(result)
            result = add_words(context, result, resolve_encoder(result, encoder, context), words, vocabulary, photos)
        return result if writer is None else writer.set_result(result)
