"""Decoding of images with more than 8 bits per sample, including DICOM."""

import io

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.dataset import Dataset
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from support.color_model import build_color_model
from support.dicom import encode_dicom

from conceptrt.engine import InputError
from conceptrt.engine.data import decoding, windows
from conceptrt.engine.data.decoding import decode_image, identify_image
from conceptrt.engine.data.image_record import ImageRecord, UnreadableImageError
from conceptrt.engine.data.windows import parse_window
from conceptrt.export import Preprocessing

EXPECTED_RGB_8BIT = np.random.default_rng(0).integers(0, 256, (32, 48, 3))
RGB = np.rint(EXPECTED_RGB_8BIT * 4095 / 255).astype(np.uint16)
GRAY, OPAQUE = RGB[..., 0].copy(), np.full((32, 48), 65535, np.uint16)
EXPECTED_GRAY_8BIT = EXPECTED_RGB_8BIT[..., [0, 0, 0]]


def decode_pixels(source, window=None, size=(32, 48)):
    preprocessing = Preprocessing(size=size, scale=1.0, mean=(0, 0, 0), std=(1, 1, 1), resize="stretch", channels="rgb")
    return decode_image(ImageRecord.from_source(source, 0), preprocessing, parse_window(window)).pixels.astype(int)


def encode_tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def encode_with_opencv(suffix, values):
    return cv2.imencode(suffix, values)[1].tobytes()


def encode_jpeg_2000(values, bits):
    return bytes(imagecodecs.jpeg2k_encode(values, bitspersample=bits, reversible=True))


def encode_pnm(magic_number, values):
    return magic_number + b"\n# 12 bits\n48 32\n4095\n" + values.astype(">u2").tobytes()


SIXTEEN_BIT_SOURCES = {
    "gray png": (encode_with_opencv(".png", GRAY), EXPECTED_GRAY_8BIT),
    "rgb png": (encode_with_opencv(".png", RGB[..., ::-1]), EXPECTED_RGB_8BIT),
    "rgba png": (encode_with_opencv(".png", np.dstack([RGB[..., ::-1], OPAQUE])), EXPECTED_RGB_8BIT),
    "gray and alpha png": (bytes(imagecodecs.png_encode(np.dstack([GRAY, OPAQUE]))), EXPECTED_GRAY_8BIT),
    "ppm": (encode_with_opencv(".ppm", RGB[..., ::-1]), EXPECTED_RGB_8BIT),
    "jpeg 2000": (encode_jpeg_2000(RGB, 16), EXPECTED_RGB_8BIT),
    "lzw tiff": (encode_with_opencv(".tif", RGB[..., ::-1]), EXPECTED_RGB_8BIT),
    "planar tiff": (encode_tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), EXPECTED_RGB_8BIT),
    "white-is-zero tiff": (encode_tiff(GRAY, photometric="miniswhite", byteorder=">"), 255 - EXPECTED_GRAY_8BIT),
    "signed tiff": (encode_tiff(GRAY.astype(np.int16)), EXPECTED_GRAY_8BIT),
    "float tiff": (encode_tiff(RGB.astype(np.float32), photometric="rgb"), EXPECTED_RGB_8BIT),
    "rotated tiff": (encode_tiff(np.rot90(GRAY), extratags=[(274, "H", 1, 6)]), EXPECTED_GRAY_8BIT),
    "array": (RGB, EXPECTED_RGB_8BIT),
    "image": (Image.fromarray(GRAY), EXPECTED_GRAY_8BIT),
}
TWELVE_BIT_SOURCES = {
    "pgm": (encode_pnm(b"P5", GRAY), EXPECTED_GRAY_8BIT),
    "12-bit ppm": (encode_pnm(b"P6", RGB), EXPECTED_RGB_8BIT),
    "12-bit jpeg 2000": (encode_jpeg_2000(RGB, 12), EXPECTED_RGB_8BIT),
    "12-bit gray jpeg 2000": (encode_jpeg_2000(GRAY, 12), EXPECTED_GRAY_8BIT),
}


@pytest.mark.parametrize("name", SIXTEEN_BIT_SOURCES | TWELVE_BIT_SOURCES)
def test_window_uses_stored_values_in_every_format(name, monkeypatch):
    monkeypatch.setattr(windows, "_BLOCK_PIXELS", 500)
    source, expected = (SIXTEEN_BIT_SOURCES | TWELVE_BIT_SOURCES)[name]
    assert np.array_equal(decode_pixels(source, "0,4095"), expected)


@pytest.mark.parametrize("name", TWELVE_BIT_SOURCES)
def test_window_defaults_to_declared_range(name):
    assert np.array_equal(decode_pixels(TWELVE_BIT_SOURCES[name][0]), TWELVE_BIT_SOURCES[name][1])


def test_large_image_reduction_preserves_appearance(monkeypatch):
    content = encode_tiff(GRAY.repeat(31, 0).repeat(31, 1), extratags=[(274, "H", 1, 6)])
    unreduced = decode_pixels(content, "0,4095", size=(24, 16))
    monkeypatch.setattr(decoding, "_LARGE_IMAGE_PIXELS", 1000)
    assert 0 < np.abs(decode_pixels(content, "0,4095", size=(24, 16)) - unreduced).mean() < 2


def test_stretch_applies_only_on_request():
    content = encode_with_opencv(".png", np.array([[100, 125, 200]], np.uint16) * 257)
    assert decode_pixels(content, size=(1, 3))[0, :, 0].tolist() == [100, 125, 200]
    assert decode_pixels(content, " Stretch", size=(1, 3))[0, :, 0].tolist() == [0, 64, 255]


def test_high_bit_depth_png_applies_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY)).save(buffer := io.BytesIO(), "PNG", exif=exif)
    assert np.array_equal(decode_pixels(buffer.getvalue(), "0,4095"), EXPECTED_GRAY_8BIT)


def test_high_bit_depth_transparency_becomes_white():
    assert (decode_pixels(encode_with_opencv(".png", np.dstack([RGB, 0 * OPAQUE]))) == 255).all()


@pytest.mark.parametrize("window", ["5", "9,1", "a,b", "0,inf", (1, 2, 3), 7])
def test_invalid_window_is_rejected(window):
    with pytest.raises(InputError, match="window"):
        parse_window(window)


DARK_PNG, BRIGHT_PNG = encode_with_opencv(".png", GRAY), encode_with_opencv(".png", GRAY * 16)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_color_model(tmp_path_factory.mktemp("model"))


def test_mostly_blank_images_are_rejected(model):
    for images in ([DARK_PNG], [DARK_PNG, DARK_PNG, BRIGHT_PNG], [encode_tiff(GRAY.astype(np.float32))]):
        with pytest.raises(InputError, match='window="LOW,HIGH"'):
            model.predict(images)


def test_minority_of_blank_images_is_accepted(model):
    assert len(model.predict([DARK_PNG, BRIGHT_PNG, BRIGHT_PNG])) == 3


def test_model_applies_explicit_window(model, tmp_path):
    windowed_model = build_color_model(tmp_path, window="0,4095")
    assert np.array_equal(windowed_model.predict(DARK_PNG), model.predict(EXPECTED_GRAY_8BIT.astype(np.uint8)))


def build_sequence(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


RESCALING = {"RescaleSlope": 2, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": [1000.5, 40], "WindowWidth": [2001, 80]}
WINDOWED = np.clip((2.0 * GRAY - 1000) / 2000, 0, 1)[..., None] * 255
FUNCTIONAL_GROUPS = build_sequence(
    PixelValueTransformationSequence=build_sequence(**RESCALING), FrameVOILUTSequence=build_sequence(**WINDOW)
)


@pytest.mark.parametrize(
    ("content", "window", "expected"),
    [
        (encode_dicom(GRAY), None, EXPECTED_GRAY_8BIT),
        (encode_dicom(GRAY, "MONOCHROME1"), None, 255 - EXPECTED_GRAY_8BIT),
        (encode_dicom(GRAY, **RESCALING, **WINDOW), None, WINDOWED),
        (encode_dicom(GRAY, "MONOCHROME1", **RESCALING, **WINDOW), None, 255 - WINDOWED),
        (encode_dicom(GRAY, SharedFunctionalGroupsSequence=FUNCTIONAL_GROUPS), None, WINDOWED),
        (encode_dicom(GRAY, **RESCALING, **WINDOW), "-1000,7190", EXPECTED_GRAY_8BIT),
        (encode_dicom(EXPECTED_RGB_8BIT.astype(np.uint8), "RGB", 8), "0,4095", EXPECTED_RGB_8BIT),
    ],
    ids=["plain", "inverted", "windowed", "both", "enhanced", "explicit window", "color"],
)
def test_dicom_applies_rescale_window_and_polarity(content, window, expected):
    assert np.abs(decode_pixels(content, window) - expected).max() <= 0.51


def test_patient_id_becomes_hashed_group(recwarn):
    patient_ids = ["Doe-1957", "Doe-1957 ", "Roe" * 40, ""]
    contents = [encode_dicom(GRAY, PatientID=patient_id) for patient_id in patient_ids]
    groups = [identify_image(ImageRecord.from_source(content, 0))[0].group for content in contents]
    assert groups[0] == groups[1] != groups[2]
    assert groups[3] is None
    assert "oe" not in str(groups)
    assert not recwarn


def test_explicit_group_overrides_patient_id():
    record = ImageRecord.from_source(encode_dicom(GRAY, PatientID="Doe"), 0, group="explicit")
    assert identify_image(record)[0].group == "explicit"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (encode_dicom(np.stack([GRAY, GRAY])), "several frames"),
        (encode_dicom(GRAY, **WINDOW, VOILUTFunction="DOE"), "can't render it"),
        (encode_dicom(GRAY)[:-100], "can't render it"),
        (encode_dicom(GRAY, Rows=9000, Columns=9000), "limit of 80 megapixels"),
    ],
    ids=["frames", "invalid tag", "truncated", "huge"],
)
def test_dicom_error_gives_reason_without_tag_values(content, reason):
    with pytest.raises(UnreadableImageError, match=reason) as error_info:
        decode_pixels(content)
    assert "DOE" not in str(error_info.value)


def encode_tiff_pages(*pages):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for page in pages:
            writer.write(page)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_thumbnail_is_ignored(dtype):
    image = GRAY.astype(dtype)
    content = encode_tiff_pages(image, image[::2, ::2])
    np.testing.assert_array_equal(decode_pixels(content), decode_pixels(encode_tiff(image)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_stack_is_rejected(dtype):
    image = GRAY.astype(dtype)
    for stack in (encode_tiff_pages(image, image), encode_tiff_pages(image, image[::2, ::2], image)):
        with pytest.raises(UnreadableImageError, match="several pages"):
            decode_pixels(stack)


@pytest.mark.real
def test_real_dicom_files_match_pydicom(data):
    skipped = []
    for path in sorted((data / "dicom").iterdir()):
        dataset = pydicom.dcmread(path)
        try:
            pixels = decode_pixels(path, size=(dataset.Rows, dataset.Columns))
        except UnreadableImageError as error:
            skipped.append((path.name, "frames" in error.reason))
            continue
        expected = dataset.pixel_array
        if expected.ndim == 2:
            # Black and white are pydicom's outputs for the extreme input values.
            black, white = (
                sorted(apply_voi_lut(np.array([-(2**20), 2**20]), dataset)) if "WindowWidth" in dataset else (0, 65535)
            )
            normalized = (apply_voi_lut(apply_modality_lut(expected, dataset), dataset) - black) / (white - black)
            expected = 255 * (1 - normalized if dataset.PhotometricInterpretation == "MONOCHROME1" else normalized)
        assert np.abs(pixels - np.atleast_3d(expected)).max() <= 0.51, path.name
        assert pixels.std() > 20, path.name
    assert skipped == [("emri_small.dcm", True)]
