"""The `export` and `layers` commands, which need a model but no images."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .application import register_command
from .execution import print_lines, print_table
from .options import LayerOption, ModelArgument, QuietOption, SourceFlags


@register_command
def export(
    model: ModelArgument,
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.onnx", help="The file to write.")],
    source_flags: SourceFlags,
    layer: LayerOption = None,
    quiet: QuietOption = False,
) -> None:
    """Write one ONNX file with hidden-layer outputs, gradients, preprocessing and labels."""
    from ...export import export

    network = export(model, out, layers=layer or (), **source_flags.to_kwargs())
    if not quiet:
        print_lines(
            f"Wrote {out} with the activations and gradients of {', '.join(layer or [network.resolve_layer().name])}."
        )
        print_lines(str(network.preprocessing) if network.has_preprocessing else "Analysing it will need --scale.")


@register_command
def layers(model: ModelArgument, source_flags: SourceFlags) -> None:
    """List a model's layers, and whether gradients reach them."""
    from ...export import load_network
    from ...export.files import get_default_cache_dir

    network = load_network(model, cache_dir=get_default_cache_dir(), **source_flags.to_kwargs())
    rows = []
    for layer in network.layers:
        gradient_status = "yes, but in one member of an ensemble" if network.get_caveat(layer) else "yes"
        rows.append((layer.name, " × ".join(map(str, layer.shape)), layer.rejection_reason or gradient_status))
    print_table(("Layer", "Shape", "Gradients reach it"), rows)
    print_lines(f"Without --layer, {network.resolve_layer().name} is used.")
