"""Image files that decoders misread or refuse: a ramp renders as a ramp, or the run says why it can't."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset
from support.dicom import encode_dicom

from conceptrt.engine.data.decoding import decode_image
from conceptrt.engine.data.image_record import ImageRecord, UnreadableImageError
from conceptrt.export import Preprocessing

UNIT_RAMP = np.tile(np.linspace(0, 1, 48), (8, 1))
RAMP_8_BIT, RAMP_10_BIT = np.rint(255 * UNIT_RAMP).astype(np.uint8), np.rint(1023 * UNIT_RAMP).astype(np.uint16)
SIGNED_RAMP = RAMP_10_BIT.astype(np.int16) - 512
COLOR_RAMP = np.dstack([RAMP_8_BIT, 255 - RAMP_8_BIT, RAMP_8_BIT // 2])


def decode_content(content, size=(8, 48)):
    preprocessing = Preprocessing(size=size, scale=1.0, mean=(0, 0, 0), std=(1, 1, 1), resize="stretch", channels="rgb")
    return decode_image(ImageRecord.from_source(content, 0), preprocessing)


def encode_tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def build_lookup_table(entries, bits, first_value=0, dtype=None):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first_value, bits])
    table.add_new("LUTData", *(("OW", entries.astype(dtype).tobytes()) if dtype else ("US", entries.tolist())))
    return [table]


def compress_dicom(values, syntax, frame, interpretation="MONOCHROME2", bits=10):
    dataset = pydicom.dcmread(io.BytesIO(encode_dicom(values, interpretation, bits)))
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, pydicom.encaps.encapsulate([bytes(frame)])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.save_as(buffer := io.BytesIO())
    return buffer.getvalue()


ENTRIES = np.arange(1024)
DICOM_TAGS = {
    "8-bit VOI LUT": {"VOILUTSequence": build_lookup_table(ENTRIES // 4, 8)},
    "packed 8-bit VOI LUT": {"VOILUTSequence": build_lookup_table(ENTRIES // 4, 8, dtype="u1")},
    "overstated depth": {"VOILUTSequence": build_lookup_table(ENTRIES * 4, 16, dtype="<u2")},
    "rescaled VOI LUT": {
        "RescaleSlope": 1,
        "RescaleIntercept": -100,
        "VOILUTSequence": build_lookup_table(ENTRIES, 10, first_value=2**16 - 100),
    },
    "12-bit Modality LUT": {"ModalityLUTSequence": build_lookup_table(ENTRIES * 4, 12)},
    "Modality LUT and window": {
        "ModalityLUTSequence": build_lookup_table(ENTRIES * 2, 12),
        "WindowCenter": 1024,
        "WindowWidth": 2048,
    },
    "zero width": {"WindowCenter": 5, "WindowWidth": 0},
    "empty function": {"WindowCenter": 512, "WindowWidth": 1024, "VOILUTFunction": ""},
    "empty tags": {"RescaleSlope": None, "RescaleIntercept": 7, "WindowCenter": None, "VOILUTSequence": []},
    "unknown character set": {"SpecificCharacterSet": "ISO IR 100"},
}
RAMPS = {name: lambda tags=tags: encode_dicom(RAMP_10_BIT, bits=10, **tags) for name, tags in DICOM_TAGS.items()} | {
    "inverse shape": lambda: encode_dicom(1023 - RAMP_10_BIT, bits=10, PresentationLUTShape="INVERSE"),
    "one inversion": lambda: encode_dicom(1023 - RAMP_10_BIT, "MONOCHROME1", 10, PresentationLUTShape="INVERSE"),
    "lossless JPEG": lambda: compress_dicom(
        RAMP_10_BIT, uid.JPEGLosslessSV1, imagecodecs.ljpeg_encode(RAMP_10_BIT, bitspersample=10)
    ),
    "signed lossless JPEG": lambda: compress_dicom(
        SIGNED_RAMP, uid.JPEGLossless, imagecodecs.ljpeg_encode(SIGNED_RAMP.view(np.uint16), bitspersample=16)
    ),
    "JPEG-LS": lambda: compress_dicom(RAMP_10_BIT, uid.JPEGLSLossless, imagecodecs.jpegls_encode(RAMP_10_BIT)),
    "int8 TIFF": lambda: encode_tiff((RAMP_8_BIT.astype(int) - 128).astype(np.int8)),
}


@pytest.mark.parametrize("name", RAMPS)
def test_ramp_renders_as_a_ramp_without_warnings(name, recwarn):
    content = RAMPS[name]()
    recwarn.clear()
    image = decode_content(content)
    assert np.abs(image.pixels - 255 * UNIT_RAMP[..., None]).max() <= 1.01
    assert image.fills_range
    assert not recwarn


@pytest.mark.parametrize(
    "encode",
    [
        lambda: encode_tiff(COLOR_RAMP, photometric="minisblack", planarconfig="contig"),
        lambda: encode_tiff(COLOR_RAMP.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        lambda: encode_tiff(COLOR_RAMP, compression="jpeg2000", compressionargs={"reversible": True}),
        lambda: encode_tiff(COLOR_RAMP, compression="lerc"),
        lambda: compress_dicom(
            COLOR_RAMP,
            uid.JPEGLosslessSV1,
            imagecodecs.jpeg8_encode(COLOR_RAMP, lossless=True, outcolorspace="RGB"),
            interpretation="RGB",
            bits=8,
        ),
    ],
    ids=["bands", "planar bands", "JPEG 2000", "LERC", "lossless DICOM"],
)
def test_color_layouts_keep_their_values(encode):
    assert np.array_equal(decode_content(encode()).pixels, COLOR_RAMP)


def test_error_names_the_bands_of_a_multispectral_tiff():
    with pytest.raises(UnreadableImageError, match="5 bands of uint8"):
        decode_content(encode_tiff(np.dstack([RAMP_8_BIT] * 5), photometric="minisblack", planarconfig="contig"))


@pytest.mark.parametrize(
    ("values", "fills_range"),
    [
        (RAMP_10_BIT * 3 + 31744, False),
        (np.where(UNIT_RAMP < 0.2, 0, RAMP_10_BIT * 3 + 31744), False),
        (np.float32(2 * UNIT_RAMP - 1), False),
        (np.float32(1.1 * UNIT_RAMP - 0.05), True),
        (RAMP_10_BIT * 30 + 20000, True),
        ((UNIT_RAMP > 0.5) * np.uint16(65535), True),
    ],
    ids=["offset", "offset with padding", "signed floats", "overshoot", "half the range", "binary"],
)
def test_range_check_uses_the_visible_span(values, fills_range):
    assert decode_content(encode_tiff(values)).fills_range == fills_range


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_animation_is_rejected(image_format):
    first, second = Image.fromarray(COLOR_RAMP), Image.fromarray(255 - COLOR_RAMP)
    first.save(buffer := io.BytesIO(), image_format, save_all=True, append_images=[second])
    with pytest.raises(UnreadableImageError, match="animation"):
        decode_content(buffer.getvalue())


def test_large_jpeg_gives_the_pixels_of_a_full_decode():
    pixels = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    expected = decode_content(np.asarray(Image.open(buffer)), (32, 32)).pixels
    assert np.array_equal(decode_content(buffer.getvalue(), (32, 32)).pixels, expected)
