"""DICOM decoding with pydicom. Tags contain personal data, so no tag value may leave this module."""

import contextlib
import hashlib
import importlib.util
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from .high_bit_depth import HighBitDepthImage
from .windows import PixelSamples, ValueRange, Window, get_integer_range

_OPTIONAL_KEYWORDS = (
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
)


def open_dicom(content: bytes) -> HighBitDepthImage | None:
    """Open DICOM `content`, with the hash of its patient ID as the group. Return None for other formats."""
    if content[128:132] != b"DICM":
        return None
    if importlib.util.find_spec("pydicom") is None:
        raise ValueError("DICOM needs pydicom: install conceptrt with its 'dicom' extra")
    import pydicom

    with _redact_errors("it is not a DICOM file that holds an image"):
        dataset = pydicom.dcmread(io.BytesIO(content))
        width, height, frame_count = (int(dataset.Columns), int(dataset.Rows), int(dataset.get("NumberOfFrames") or 1))
        # Read the raw bytes, since pydicom's warning about a malformed value quotes that value.
        element: Any = dataset.get_item("PatientID")
        patient_id = ((element and element.value) or b"").strip(b" \0")
    if frame_count > 1:
        raise ValueError("it holds several frames; save the one to use as a file of its own")

    def decode_samples(window: Window) -> PixelSamples:
        with _redact_errors("pydicom can't render it: it is damaged, or needs a plugin for its compression"):
            return _decode_samples(dataset, window)

    patient_hash = hashlib.sha256(patient_id).hexdigest() if patient_id else None
    return HighBitDepthImage(width, height, decode_samples, group=patient_hash)


@contextlib.contextmanager
def _redact_errors(reason: str) -> Iterator[None]:
    """Replace any exception except `MemoryError` with `ValueError(reason)`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception:  # pydicom raises many types, whose messages quote tag values
        raise ValueError(reason) from None


def _decode_samples(dataset: Any, window: Window) -> PixelSamples:
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_windowing

    values = _decode_pixel_data(dataset)
    value_range = get_integer_range(dataset.BitsStored, bool(dataset.PixelRepresentation))
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)
        value_range = get_integer_range(values.itemsize * 8)
    if values.ndim == 3:
        return PixelSamples(values, value_range, is_windowed=values.itemsize == 1)
    _normalize_display_attributes(dataset)
    if "ModalityLUTSequence" in dataset:
        values, value_range = _apply_lookup_table(values, value_range, dataset.ModalityLUTSequence[0])
        window_range = get_integer_range(dataset.ModalityLUTSequence[0].LUTDescriptor[2])
    else:
        values = apply_modality_lut(values, dataset)
        window_range = tuple(apply_modality_lut(np.array(value_range), dataset).tolist())
        value_range = min(window_range), max(window_range)
    is_windowed = window == "declared" and ("VOILUTSequence" in dataset or "WindowWidth" in dataset)
    if is_windowed and "VOILUTSequence" in dataset:
        values, value_range = _apply_lookup_table(values, value_range, dataset.VOILUTSequence[0])
    elif is_windowed:
        values, value_range = apply_windowing(values, dataset), window_range
    # The standard requires INVERSE with MONOCHROME1, so the two state one inversion.
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return PixelSamples(values[..., None], value_range, is_inverted, is_windowed)


def _decode_pixel_data(dataset: Any) -> np.ndarray:
    """Return the stored values. imagecodecs decodes the kinds of JPEG for which pydicom would need a plugin."""
    from pydicom import encaps, uid

    syntax, is_gray = dataset.file_meta.TransferSyntaxUID, dataset.SamplesPerPixel == 1
    is_lossless = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)
    if not (
        (is_lossless and (is_gray or dataset.PhotometricInterpretation == "RGB"))
        or (syntax == uid.JPEGExtended12Bit and is_gray)
    ):
        return dataset.pixel_array
    import imagecodecs

    frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    # A frame of another size than the header's, which was checked against the limit, doesn't fit `values`.
    shape = (dataset.Rows, dataset.Columns) if is_gray else (dataset.Rows, dataset.Columns, 3)
    values = np.empty(shape, np.uint8 if dataset.BitsAllocated == 8 else np.uint16)
    if syntax in uid.JPEGLSTransferSyntaxes:
        imagecodecs.jpegls_decode(frame, out=values)
    else:
        color_space = None if is_gray else "RGB"
        imagecodecs.jpeg8_decode(frame, colorspace=color_space, outcolorspace=color_space, out=values)
    unused_bits = 8 * values.itemsize - dataset.BitsStored
    return (values << unused_bits).view(
        f"{'i' if dataset.PixelRepresentation else 'u'}{values.itemsize}"
    ) >> unused_bits


def _normalize_display_attributes(dataset: Any) -> None:
    """Leave `dataset` with complete and valid rescaling and window attributes at its top level, or with none."""
    # Enhanced DICOM stores them in functional groups, which pydicom ignores.
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups_keyword, ()):
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(keyword, [])[:1]:
                    dataset.update(item)
    for keyword in _OPTIONAL_KEYWORDS:
        if keyword in dataset and dataset[keyword].is_empty:
            del dataset[keyword]
    if "ModalityLUTSequence" in dataset:
        dataset.pop("RescaleSlope", None)
    elif "RescaleSlope" in dataset or "RescaleIntercept" in dataset:
        dataset.RescaleSlope = dataset.get("RescaleSlope") or 1
        dataset.RescaleIntercept = dataset.get("RescaleIntercept", 0)
    window_width = float(np.ravel(dataset.get("WindowWidth", 0))[0])
    if window_width <= 0 or "WindowCenter" not in dataset:
        dataset.pop("WindowWidth", None)
    elif window_width < 1 and dataset.get("VOILUTFunction", "LINEAR") == "LINEAR":
        dataset.VOILUTFunction = "LINEAR_EXACT"


def _apply_lookup_table(values: np.ndarray, value_range: ValueRange, table: Any) -> tuple[np.ndarray, ValueRange]:
    """Return `values` mapped by a Modality or VOI `table`, and their new range.

    pydicom's functions overflow on entries of 8 bits, and refuse a Modality LUT of 12.
    """
    entry_count, first_value, bits = table.LUTDescriptor
    if value_range[0] < 0 and first_value >= 2**15:  # a signed value that was stored as unsigned
        first_value -= 2**16
    if isinstance(data := table.LUTData, bytes):
        byte_order = ">" if table.original_encoding[1] is False else "<"
        data = np.frombuffer(data, f"{byte_order}u2" if len(data) >= 2 * (entry_count or 2**16) else np.uint8)
    entries = np.array(data, np.uint16, ndmin=1)
    if bits == 8 and 2 * len(entries) == entry_count:  # two entries to a word
        entries = entries.astype("<u2").view(np.uint8)
    used_bits = max(int(entries.max()).bit_length(), 1)
    bits = bits if bits - 2 < used_bits <= bits else used_bits  # files overstate and understate the depth
    indices = np.clip(np.rint(values.astype(np.float32) - first_value), 0, len(entries) - 1)
    return entries[indices.astype(np.uint16)], get_integer_range(bits)
