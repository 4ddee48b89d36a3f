"""Decoding ROS image messages."""

import contextlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from dev_support.video_files import (
    RAW_ENCODINGS,
    get_expected_rgb,
    make_compressed_image_fields,
    make_raw_image_fields,
)
from edge_models.errors import VideoError
from edge_models.video.image_messages import decode_compressed_image, decode_image_message, decode_raw_image

# The bytes of a 2x2 red image in each encoding.
RED_BLOCKS = {
    "bgra8": [[0, 0, 255, 9] * 2] * 2,
    "yuv422": [[90, 81, 240, 81]] * 2,
    "yuv422_yuy2": [[81, 90, 81, 240]] * 2,
    "bayer_rggb8": [[255, 0], [0, 0]],
    "bayer_bggr8": [[0, 0], [0, 255]],
    "bayer_gbrg8": [[0, 0], [255, 0]],
    "bayer_grbg8": [[0, 255], [0, 0]],
}
NOISE = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
JPEG_DATA = make_compressed_image_fields(NOISE, ".jpg")["data"]


@pytest.mark.parametrize("encoding", RED_BLOCKS)
def test_red_image_is_decoded_as_red(encoding):
    rows = np.tile(np.uint8(RED_BLOCKS[encoding]), (3, 4))
    rgb = decode_raw_image(rows.tobytes(), encoding, width=8, height=6, step=rows.shape[1])
    np.testing.assert_allclose(rgb.astype(int), np.full((6, 8, 3), [255, 0, 0]), atol=2)


@pytest.mark.parametrize("encoding", RAW_ENCODINGS)
def test_any_size_padding_and_byte_order_give_the_same_pixels(encoding):
    rng = np.random.default_rng(0)
    for _ in range(10):
        block_colors = rng.integers(0, 256, (*rng.integers(1, 6, 2), 3), np.uint8)
        rgb = block_colors.repeat(6, 0).repeat(6, 1)
        fields = make_raw_image_fields(rgb, encoding, padding=rng.integers(5), big_endian=rng.random() < 0.5)
        block_centers = decode_image_message(SimpleNamespace(**fields))[2::6, 3::6]
        np.testing.assert_allclose(
            block_centers.astype(int), get_expected_rgb(block_colors, encoding), atol=3
        )


def test_any_header_gives_an_image_of_its_size_or_a_video_error():
    rng = np.random.default_rng(0)
    decoded_count = 0
    for _ in range(3000):
        width, height, step, byte_count = rng.integers(0, (7, 7, 40, 300)).tolist()
        with contextlib.suppress(VideoError):
            rgb = decode_raw_image(bytes(byte_count), str(rng.choice(RAW_ENCODINGS)), width, height, step)
            assert (rgb.shape, rgb.dtype) == ((height, width, 3), np.uint8)
            decoded_count += 1
    assert decoded_count > 300


def test_compressed_image_is_rgb_even_if_it_was_a_bayer_mosaic():
    red = np.full((4, 4, 3), [255, 0, 0], np.uint8)
    assert (decode_compressed_image(**make_compressed_image_fields(red)) == red).all()
    mosaic = make_raw_image_fields(red, "bayer_grbg8")["data"].reshape(4, 4)
    _, png_data = cv2.imencode(".png", mosaic)
    assert (decode_compressed_image(png_data, "bayer_grbg8; png compressed ") == red).all()


@pytest.mark.parametrize(
    ("decode", "expected_message"),
    [
        (lambda: decode_raw_image(bytes(48), "32FC1", 4, 3, 16), "'32FC1', which is depth"),
        (lambda: decode_raw_image(bytes(48), "8UC3", 4, 3, 16), "encoding is '8UC3'"),
        (lambda: decode_raw_image(bytes(48), "rgb8", 4, 4, 8), "step 8"),
        (lambda: decode_raw_image(bytes(40), "rgb8", 4, 4, 12), "40 bytes"),
        (lambda: decode_raw_image(b"", "rgb8", 20_000, 20_000, 60_000), "over 140,000,000 pixels"),
        (lambda: decode_compressed_image(JPEG_DATA, "16UC1; png compressed"), "depth"),
        (lambda: decode_compressed_image(JPEG_DATA[: len(JPEG_DATA) // 2]), "JPEG"),
        (lambda: decode_compressed_image(b""), "JPEG"),
    ],
)
def test_invalid_image_reports_the_cause(decode, expected_message):
    with pytest.raises(VideoError, match=expected_message):
        decode()
