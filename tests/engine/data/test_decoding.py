import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from conceptrt.engine.data.decoding import decode_image, identify_image
from conceptrt.engine.data.image_record import MAX_FILE_BYTES, ImageRecord, UnreadableImageError
from conceptrt.export import Preprocessing

COLORS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [240, 240, 40]]], np.uint8)
QUADRANTS = COLORS.repeat(32, 0).repeat(48, 1)


def decode_source(source, size=(64, 96), resize="stretch", window="declared"):
    preprocessing = Preprocessing(size=size, scale=1.0, mean=(0, 0, 0), std=(1, 1, 1), resize=resize, channels="rgb")
    return decode_image(ImageRecord.from_source(source, 0), preprocessing, window)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def sample_quadrants(pixels):
    height, width = pixels.shape[:2]
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", image_format) for image_format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")]
    + [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG"), ("P", "PNG")],
)
def test_format_decodes_to_expected_colors(mode, image_format):
    image = Image.fromarray(QUADRANTS).convert(mode, palette=Image.Palette.ADAPTIVE)
    np.testing.assert_allclose(
        sample_quadrants(decode_source(encode_image(image, image_format)).pixels), COLORS, atol=6
    )


def test_source_types_give_same_pixels(tmp_path):
    Image.fromarray(QUADRANTS).save(path := tmp_path / "image.png")
    for source in (path, str(path), path.read_bytes(), Image.open(path), QUADRANTS, QUADRANTS[:, ::-1][:, ::-1]):
        assert np.array_equal(decode_source(source).pixels, QUADRANTS)


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(image_format, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    decoded = decode_source(encode_image(Image.fromarray(np.rot90(QUADRANTS, rotation_count)), image_format, exif=exif))
    assert decoded.size == (64, 96)
    np.testing.assert_allclose(sample_quadrants(decoded.pixels), COLORS, atol=6)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_grayscale_expands_to_rgb(image_format):
    pixels = decode_source(encode_image(Image.fromarray(QUADRANTS[..., 0]), image_format)).pixels
    np.testing.assert_allclose(sample_quadrants(pixels), COLORS[..., [0, 0, 0]], atol=6)


def test_transparent_pixels_become_white():
    assert (decode_source(encode_image(Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "PNG")).pixels == 255).all()


def test_padding_reports_placement():
    padded = decode_source(QUADRANTS, (48, 48), "pad")
    assert padded.placement == (0, 8, 48, 40)
    assert not padded.pixels[:8].any()
    assert np.array_equal(sample_quadrants(padded.pixels[8:40]), COLORS)


def test_cropping_reports_placement():
    cropped = decode_source(QUADRANTS, (32, 32), "crop")
    assert cropped.placement == (-8, 0, 40, 32)
    assert np.array_equal(sample_quadrants(cropped.pixels), COLORS)


def test_jpeg_draft_decoding_preserves_size_and_colors():
    decoded = decode_source(encode_image(Image.fromarray(QUADRANTS.repeat(20, 0).repeat(20, 1)), "JPEG"))
    assert decoded.size == (1280, 1920)
    np.testing.assert_allclose(sample_quadrants(decoded.pixels), COLORS, atol=6)


def forge_png_size(width, height):
    content = bytearray(encode_image(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not in a known image format"),
        (bytes(128) + b"DICM" + bytes(50), "DICOM"),
        (encode_image(Image.fromarray(QUADRANTS), "JPEG")[:-200], "(?i)truncated"),
        (forge_png_size(9000, 9000), "limit of 80 megapixels"),
        (forge_png_size(90_000, 90_000), "limit of 80 megapixels"),
        (np.zeros((3, 8, 8), np.uint8), "height × width × 3"),
        (np.zeros((8, 8, 3)), "must be uint8"),
        ("no/such.jpg", "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_image_reports_reason(source, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_source(source)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (path := tmp_path / "huge.jpg").open("wb") as stream:
        stream.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UnreadableImageError, match="256 MiB"):
        identify_image(ImageRecord.from_source(path, 0))


@pytest.mark.real
def test_unusual_real_files_match_opencv(data):
    rejected_names = []
    for path in sorted((data / "odd").iterdir()):
        try:
            decoded = decode_source(path, (64, 64))
        except UnreadableImageError:
            rejected_names.append(path.name)
            continue
        # OpenCV's decoders and EXIF handling are independent of Pillow, which supplies only the alpha channel.
        expected = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        alpha = ImageOps.exif_transpose(Image.open(path)).convert("RGBA").getchannel("A").resize((64, 64))
        assert decoded.size == expected.shape[:2], path.name
        error = np.abs(decoded.pixels - cv2.resize(expected, (64, 64), interpolation=cv2.INTER_AREA).astype(int))
        assert error[np.asarray(alpha) == 255].mean() < 6, path.name
    assert rejected_names == ["Huge-Pickwick-Lake-Blue-Catfishs-05100914.jpg", "gecko.jpg"]  # empty, and animated
