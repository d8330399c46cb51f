"""Text search over a run's concepts, neurons and images."""

from typing import Any, Unpack, cast

from ...export.errors import InputError
from ..context.pipeline_context import PipelineContext
from ..context.run_context import Controls
from ..data.image_sources import ImageSource
from ..naming.embeddings import check_embeddable, get_embeddings
from ..naming.encoder import Encoder, EncoderSource, resolve_encoder
from ..naming.search import search_embeddings
from ..pipeline.run_loading import RunSource, load_model, load_run
from ..report.result import Result

_MAX_QUERY_LENGTH = 200
_INHERITED_SETTINGS = ("photos_path", "photo_table", "layers")


def search(
    run: RunSource,
    text: str,
    *,
    encoder: EncoderSource | None = None,
    photos: ImageSource | None = None,
    model: Any = None,
    device: str = "auto",
    **controls: Unpack[Controls],
) -> Result:
    """Find the concepts and slices that match `text`, such as "a ruler", with their shares, neurons and images.

    The matches are in `Result.search`. `name` needn't have run first.

    Parameters
    ----------
    run
        The result of `audit`, `evaluate`, `ace` or `hint`, or its directory.
    text
        A word or phrase of up to 200 characters.
    encoder
        An image–text model: its name on Hugging Face, its directory, or a directory from `export_encoder`.
        By default the one that named the run before, or else SigLIP, which is then downloaded.
    photos
        For a run of `hint`, which stores no images: the current location of its images, if they have moved.
    model
        The run's model, if it has moved or is already loaded.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. Ignored if `model` is a `Model`.
    **controls
        `seed`, `progress`, `cancel` and `cache_dir`. See `Controls`.
    """
    text = " ".join(str(text).split())
    if not 0 < len(text) <= _MAX_QUERY_LENGTH:
        raise InputError(f'Give a text of 1 to {_MAX_QUERY_LENGTH} characters to search for, such as "a ruler".')
    source_result = load_run(run)
    with PipelineContext("search", load_model(source_result, model, controls, device), controls) as context:
        check_embeddable(source_result)
        loaded_encoder = Encoder(context, resolve_encoder(source_result, encoder, context))
        embeddings = get_embeddings(context, source_result, loaded_encoder, photos)
        section = search_embeddings(context, source_result, loaded_encoder, embeddings, text)
        settings = source_result.provenance.settings
        context.result.settings |= cast(Any, {key: settings.get(key) for key in _INHERITED_SETTINGS if key in settings})
        return Result(**context.build_result_fields(), search=section)
