"""Image files, decoded as one-frame videos."""

import struct
import zlib

import cv2
import numpy as np
import pytest

from edge_models.errors import VideoError
from edge_models.video.decoding import convert_to_rgb, decode_frames
from edge_models.video.reader import read_first_frame
from edge_models.video.source import VideoSource

# It has odd sides, and no rotational or mirror symmetry.
UPRIGHT_RGB = np.zeros((33, 49, 3), np.uint8)
UPRIGHT_RGB[:16, :16] = (220, 30, 30)
UPRIGHT_RGB[:16, 32:] = (30, 200, 30)
UPRIGHT_BGR = UPRIGHT_RGB[..., ::-1]
# How a camera stores an upright image, for each EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda image: image,
    2: lambda image: image[:, ::-1],
    3: lambda image: image[::-1, ::-1],
    4: lambda image: image[::-1],
    5: lambda image: image.swapaxes(0, 1),
    6: lambda image: np.rot90(image),
    7: lambda image: image[::-1, ::-1].swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}
# The length of a PNG's signature and IHDR chunk.
PNG_HEADER_BYTES = 33


def encode_image(suffix, pixels):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def make_exif(orientation):
    return b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, orientation, 0, 0)


def add_jpeg_orientation(jpeg, orientation):
    segment = b"Exif\0\0" + make_exif(orientation)
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment + jpeg[2:]


def add_png_orientation(png, orientation):
    exif = make_exif(orientation)
    chunk = struct.pack(">I", len(exif)) + b"eXIf" + exif + struct.pack(">I", zlib.crc32(b"eXIf" + exif))
    return png[:PNG_HEADER_BYTES] + chunk + png[PNG_HEADER_BYTES:]


def write_and_decode(path, content):
    """Write `content` to `path`, and return its only frame as signed RGB."""
    path.write_bytes(content)
    ((time_s, frame),) = decode_frames(path)
    assert time_s == 0
    return convert_to_rgb(frame).astype(int)


@pytest.mark.parametrize("suffix", [".JPG", ".jpeg", ".png", ".bmp", ".webp", ".TIF", ".ppm"])
def test_image_is_one_frame(suffix, tmp_path):
    rgb = write_and_decode(tmp_path / f"é: 1{suffix}", encode_image(suffix.lower(), UPRIGHT_BGR))
    assert np.abs(rgb - UPRIGHT_RGB).mean() < 3


def test_16_bit_grayscale_keeps_its_levels(tmp_path):
    gray = UPRIGHT_RGB[..., :1]
    png = encode_image(".png", gray.astype(np.uint16) * 257)
    assert (write_and_decode(tmp_path / "a.png", png) == gray).all()


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_jpeg_orientation_is_applied(orientation, tmp_path):
    jpeg = encode_image(".jpg", STORAGE_TRANSFORMS[orientation](UPRIGHT_BGR))
    rgb = write_and_decode(tmp_path / "a.jpg", add_jpeg_orientation(jpeg, orientation))
    assert np.abs(rgb - UPRIGHT_RGB).mean() < 5


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_png_orientation_is_applied_and_transparency_is_white(orientation, tmp_path):
    bgra = cv2.cvtColor(UPRIGHT_RGB, cv2.COLOR_RGB2BGRA)
    bgra[20:, :9, 3] = 0
    expected = UPRIGHT_RGB.copy()
    expected[20:, :9] = 255
    png = encode_image(".png", STORAGE_TRANSFORMS[orientation](bgra))
    rgb = write_and_decode(tmp_path / "a.png", add_png_orientation(png, orientation))
    np.testing.assert_array_equal(rgb, expected)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("empty.png", b""),
        ("phone.HEIC", b"\0\0\0\x18ftypheic"),
        ("cut.png", encode_image(".png", UPRIGHT_RGB)[:-40]),
    ],
    ids=["empty", "heic", "truncated"],
)
def test_unreadable_image_is_named_with_a_hint(file_name, content, tmp_path):
    with pytest.raises(VideoError, match=f"{file_name} cannot be read as an image.*JPEG or PNG"):
        write_and_decode(tmp_path / file_name, content)


@pytest.mark.parametrize(("suffix", "bit_depth"), [(".png", 12), (".tif", 10), (".png", 16)])
def test_16_bit_images_are_scaled_by_the_bit_depth_of_their_sequence(suffix, bit_depth, tmp_path):
    for index, level in enumerate((20, 200, 200, 200, 20)):
        pixels = np.full((32, 32), (level << (bit_depth - 8)) + 1, np.uint16)
        (tmp_path / f"{index}{suffix}").write_bytes(encode_image(suffix, pixels))
    assert read_first_frame(VideoSource(tmp_path / f"1{suffix}")).max() == 200
    assert read_first_frame(VideoSource(tmp_path)).max() == 20
