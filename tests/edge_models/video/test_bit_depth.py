"""Scaling 16-bit images that use fewer bits."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from dev_support.video_files import get_expected_rgb, make_raw_image_fields
from edge_models.video.bit_depth import BitDepthEstimator
from edge_models.video.image_messages import decode_compressed_image, decode_image_message

RGB = np.uint8([[[250, 200, 40], [20, 100, 230]]]).repeat(32, 0).repeat(16, 1)
GRADIENT = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def make_message(rgb, encoding, bit_depth, dtype):
    fields = make_raw_image_fields(rgb, encoding, padding=2, big_endian=dtype == ">u2")
    data = (fields["data"].view(dtype) >> (16 - bit_depth)).astype(dtype).view(np.uint8)
    return SimpleNamespace(**fields | {"data": data})


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("encoding", ["mono16", "bgr16", "bayer_grbg16"])
def test_any_bit_depth_gives_the_same_image_also_when_the_scene_darkens(encoding, bit_depth, dtype):
    estimator = BitDepthEstimator()
    for rgb in (RGB, RGB // 20, RGB):
        decoded = decode_image_message(make_message(rgb, encoding, bit_depth, dtype), estimator)
        assert decoded[16, 8::16].tolist() == get_expected_rgb(rgb, encoding)[16, 8::16].tolist()
        assert estimator.bit_depth == bit_depth


def test_12_bit_png_is_scaled():
    _, data = cv2.imencode(".png", (4095 * GRADIENT).astype(np.uint16))
    assert decode_compressed_image(data, "mono16; png compressed ", BitDepthEstimator()).max() == 255


def test_hot_pixels_and_one_garbage_frame_do_not_darken_the_stream():
    estimator = BitDepthEstimator()
    values = (4095 * GRADIENT).astype(np.uint16)
    values[0, :3] = 65535
    expected = estimator.convert_to_uint8(values)
    assert (estimator.bit_depth, expected[0, 0]) == (12, 255)
    estimator.convert_to_uint8(np.random.default_rng(0).integers(0, 2**16, (64, 64), np.uint16))
    assert np.array_equal(estimator.convert_to_uint8(values), expected)


def test_dark_image_whose_bits_are_at_the_top_is_not_amplified():
    assert BitDepthEstimator().convert_to_uint8((255 * GRADIENT).astype(np.uint16) << 4).max() == 15
