"""The arguments and options that commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from ..data.image_table import PhotoTable
    from ..runtime.model import Model


ModelArgument = Annotated[
    str,
    Argument(metavar="MODEL", help="An .onnx file, timm:NAME, torchvision:NAME, hf:NAME or a Hugging Face directory."),
]
ImagesArgument = Annotated[
    Path,
    Argument(
        metavar="PHOTOS", help="A directory of class directories, a CSV of path, label and group, or a flat directory."
    ),
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="The output directory of an earlier run.")]
ModelOverrideOption = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The current path of the run's model, if it moved.")
]
LayerOption = Annotated[
    list[str] | None, Option("--layer", metavar="L", help="Repeatable. By default a late layer that is still spatial.")
]
DeviceOption = Annotated[str, Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
AccuracyCheckOption = Annotated[bool, Option(help="Stop if the model is no better than chance on the labeled images.")]


def _set_thread_count(thread_count: int | None) -> None:
    if thread_count is not None:
        from ..runtime.threads import set_threads

        set_threads(thread_count)


ThreadsOption = Annotated[
    int | None, Option(metavar="N", min=1, callback=_set_thread_count, help="By default one per available core.")
]
PrivateOption = Annotated[bool, Option("--private", help="Omit images and paths from all output files.")]
GatesOption = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Exit with 3 if a gate fails, or 4 if one can't be decided.")
]
QuietOption = Annotated[bool, Option("--quiet", "-q", help="Print nothing but errors.")]
RunLayerOption = Annotated[str | None, Option(metavar="L", help="One of the run's layers. By default the deepest.")]
NeuronsOption = Annotated[
    str | None, Option(metavar="N|P%", help="Refit on this number or percentage of neurons. By default all.")
]
SelectOption = Annotated[str, Option(metavar="BY", help="Select the neurons by shapley, coef or random.")]
TruthOption = Annotated[
    Path | None,
    Option(metavar="PATH", help="Boxes or masks: COCO, VOC, YOLO, CVAT, CUB, a directory of masks, or a CSV file."),
]
ObjectsOption = Annotated[
    list[str] | None,
    Option("--object", metavar="LABEL", help="A ground-truth label that shows the concept. Repeatable."),
]


def _make_option(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, help=description)


@dataclass
class TableFlags:
    """Options for a CSV file of images whose layout can't be inferred from its header."""

    path_column: Annotated[str | None, _make_option("NAME", "The CSV's column of image paths.")] = None
    label_column: Annotated[str | None, _make_option("NAME", "Its column of labels, or `none`.")] = None
    group_column: Annotated[str | None, _make_option("NAME", "Its column of patients or other groups, or `none`.")] = (
        None
    )
    photo_folder: Annotated[
        Path | None, _make_option("FOLDER", "The directory of its images. By default the CSV's directory.")
    ] = None

    def to_image_source(self, path: Path) -> Path | PhotoTable:
        """Return a `PhotoTable` for `path` if any option is set, otherwise `path` itself."""
        from ..data.image_table import PhotoTable

        return path if self == TableFlags() else PhotoTable(path, **asdict(self))


@dataclass
class SourceFlags:
    """Options for the weights, preprocessing and metadata that a model's source doesn't declare."""

    weights: Annotated[str | None, _make_option("FILE", "Your own weights for a timm:, torchvision: or hf: model.")] = (
        None
    )
    scale: Annotated[
        str | None, _make_option("X", "Multiplies 0..255 pixels, such as 1/255. A foreign file needs it.")
    ] = None
    mean: Annotated[str | None, _make_option("A,B,C", "Subtracted after --scale, in the model's channel order.")] = None
    std: Annotated[str | None, _make_option("A,B,C", "Divides after --mean.")] = None
    size: Annotated[str | None, _make_option("HxW", "The input size, such as 224 or 48x192.")] = None
    resize: Annotated[
        str | None,
        _make_option("MODE", "stretch, crop, pad, border, letterbox or topleft. By default the source's own."),
    ] = None
    crop_pct: Annotated[
        str | None, _make_option("SHARE", "Center-crop to this fraction of each side, such as 224/256.")
    ] = None
    interpolation: Annotated[
        str | None, _make_option("FILTER", "For resizing: bicubic, bilinear, nearest or lanczos.")
    ] = None
    rounding: Annotated[
        str | None, _make_option("AS", "Of the crop's position: nearest, torchvision or transformers.")
    ] = None
    channels: Annotated[str | None, _make_option("ORDER", "rgb, bgr or gray.")] = None
    labels: Annotated[str | None, _make_option("FILE", "The class names in order, `imagenet` or `coco`.")] = None
    task: Annotated[
        str | None,
        _make_option("TASK", "classification, detection, segmentation or regression, where the file doesn't show it."),
    ] = None
    head: Annotated[
        str | None, _make_option("KIND", "softmax, binary or multilabel, where the graph doesn't show it.")
    ] = None
    logits: Annotated[str | None, _make_option("NAME", "Which output holds the logits, if there are several.")] = None
    allow_unverified: Annotated[
        bool | None, Option("--allow-unverified", help="Continue if the import or a gradient can't be verified.")
    ] = None

    def to_kwargs(self) -> dict[str, Any]:
        """Return the options that are not None as keyword arguments, with `logits` renamed to `output`."""
        user_options = {key: value for key, value in asdict(self).items() if value is not None}
        return {"output" if key == "logits" else key: value for key, value in user_options.items()}


@dataclass
class ModelFlags(SourceFlags):
    """Options for opening a model for analysis."""

    window: Annotated[
        str | None,
        _make_option(
            "LOW,HIGH",
            "The values of 16-bit or DICOM images that become black and white, or `stretch`. "
            "By default as each file declares.",
        ),
    ] = None
    device: DeviceOption = "auto"
    precision: Annotated[str, _make_option("TYPE", "Of concept examples: auto, fp32, int8 (CPU) or fp16 (GPU).")] = (
        "auto"
    )

    def open_model(self, source: str) -> Model:
        from ..runtime.model import Model

        return Model(source, **self.to_kwargs())
