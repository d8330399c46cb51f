"""The Typer application: command registration, error handling and exit codes."""

import atexit
import dataclasses
import functools
import gc
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ...export.errors import ConceptrtError
from .messages import KeywordTranslator

EXIT_ERROR, EXIT_GATE_FAILED, EXIT_GATE_UNDECIDED = 2, 3, 4

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_TRANSLATOR = KeywordTranslator(app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"conceptrt {version('conceptrt')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find where an image model fails, the concepts that it relies on, and the neurons that encode them.

    Start with `conceptrt demo`, then `conceptrt audit MODEL PHOTOS -o OUT`.
    """


def register_command(function: Callable[..., None]) -> Callable[..., None]:
    """Register `function` as a command. Each dataclass parameter expands to one option per field."""
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    group_fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(function)
    def invoke_command(**values: Any) -> None:
        group_values = {
            name: groups[name](**{key: values.pop(key) for key in fields}) for name, fields in group_fields.items()
        }
        _TRANSLATOR.command_name = function.__name__
        try:
            function(**values, **group_values)
        except ConceptrtError as error:
            _exit_with_error(str(error))
        except OSError as error:  # such as a full disk while writing a temporary file
            if isinstance(error, BrokenPipeError):
                raise
            _exit_with_error(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")

    flat_parameters = [parameter for name, parameter in parameters.items() if name not in groups]
    flat_parameters += [parameter for fields in group_fields.values() for parameter in fields.values()]
    invoke_command.__signature__ = inspect.Signature(  # pyright: ignore[reportAttributeAccessIssue]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return app.command()(invoke_command)


def exit_for_verdict(verdict: str | None) -> None:
    """Exit with the status of a failed or undecided gate. Return for any other `verdict`."""
    if verdict in ("failed", "undecided"):
        raise typer.Exit(EXIT_GATE_FAILED if verdict == "failed" else EXIT_GATE_UNDECIDED)


def _exit_with_error(message: str) -> None:
    typer.echo(f"Error: {_TRANSLATOR.translate_message(message)}", err=True)
    raise typer.Exit(EXIT_ERROR)


def _skip_final_gc() -> None:
    if "torch" not in sys.modules:  # torch's Triton prints a long leak report if its objects aren't collected
        gc.freeze()


def main() -> None:
    """Configure garbage collection, BLAS and logging for this process, and run the application."""
    # Scanning the libraries' objects for garbage, especially at exit, would cost up to a second.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_gc)
    # Analyses limit BLAS to one thread, but at load time it reserves memory for every core of the host.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(_TRANSLATOR)
    handler.setLevel(logging.WARNING)
    logging.getLogger("conceptrt").addHandler(handler)
    # A label that the terminal can't encode must not abort the summary of a finished run.
    sys.stdout.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    app(prog_name="conceptrt")
