"""Drawing on frames, for display and to hide masks from the model."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge_models.roi import Region
from edge_models.schema import Array
from edge_models.tracking.zones import Polygon, ZoneMap

PRIMARY_PERSON_COLOR = (0, 255, 0)
OTHER_PERSON_COLOR = (255, 200, 0)
ZONE_COLOR = (0, 200, 255)
MASK_OUTLINE_COLOR = (255, 90, 90)
_MASK_COLOR = (128, 128, 128)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
# OpenCV 4 has only ASCII glyphs, and draws a question mark for each other byte.
_HAS_UNICODE_FONT = hasattr(cv2, "FontFace")

_Color = tuple[int, int, int]


class PersonAnnotation(NamedTuple):
    """What is drawn for one person. `box` is in fractions of the camera's whole frame."""

    track_id: int
    box: Region
    label: str
    score: float


def paint_masks(image: Array, masks: Iterable[Polygon], region: Region) -> None:
    """Fill `masks` with grey, in place. `image` shows `region` of the camera's frame."""
    for mask in masks:
        cv2.fillPoly(image, [_convert_to_pixels(mask, region, image)], _MASK_COLOR)


def draw_caption(rgb: Array, text: str) -> Array:
    """Return a copy of `rgb` with `text` in white on a darkened band along the top."""
    annotated = rgb.copy()
    band_height = _get_caption_height(rgb)
    annotated[:band_height] //= 4
    cv2.putText(
        annotated,
        _convert_to_drawable(text),
        org=(band_height // 4, band_height * 3 // 4),
        fontFace=_FONT,
        fontScale=band_height / 45,
        color=(255, 255, 255),
        thickness=max(1, band_height // 20),
        lineType=cv2.LINE_AA,
    )
    return annotated


def draw_zone_map(image: Array, zone_map: ZoneMap, region: Region) -> None:
    """Outline and name the zones and masks, in place. `image` shows `region` of the camera's frame."""
    areas = [("mask", mask, MASK_OUTLINE_COLOR) for mask in zone_map.masks]
    areas += [(zone.name, zone.polygon, ZONE_COLOR) for zone in zone_map.zones]
    for name, polygon, color in areas:
        corners = _convert_to_pixels(polygon, region, image)
        coverage = cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [corners], (1,))
        covered_rows = np.flatnonzero(coverage.any(axis=1))
        if covered_rows.size:
            cv2.polylines(image, [corners], True, color, _get_line_width(image))
            # The name is at the area's lowest visible point, since people's tags are above their boxes.
            bottom = int(covered_rows[-1])
            _draw_tag(image, name, int(coverage[bottom].argmax()), bottom + 1, color)


def draw_people(image: Array, people: Sequence[PersonAnnotation], region: Region) -> None:
    """Draw a box and a tag for each of `people`, in place. `image` shows `region` of the camera's frame.

    The first person is the primary one, who gets an asterisk, a thicker box and a colour of their own.
    """
    for index, person in reversed(list(enumerate(people))):
        is_primary = index == 0
        color = PRIMARY_PERSON_COLOR if is_primary else OTHER_PERSON_COLOR
        box = person.box
        corners = _convert_to_pixels(((box.left, box.top), (box.right, box.bottom)), region, image)
        (left, top), (right, bottom) = corners.tolist()
        line_width = _get_line_width(image) * (2 if is_primary else 1)
        cv2.rectangle(image, (left, top), (right - 1, bottom - 1), color, line_width)
        text = f"{'* ' if is_primary else ''}#{person.track_id} {person.label} {person.score:.0%}"
        _draw_tag(image, text, left, top, color)


def _draw_tag(image: Array, text: str, left: int, bottom: int, color: _Color) -> None:
    """Draw `text` in black on `color` from the corner (`left`, `bottom`), moved into `image` if needed."""
    image_height, image_width = image.shape[:2]
    text = _convert_to_drawable(text)
    height = max(14, min(image_height, image_width) // 24)
    font_scale, thickness, padding = height / 40, max(1, height // 24), height // 4
    width = cv2.getTextSize(text, _FONT, font_scale, thickness)[0][0] + 2 * padding
    left = max(0, min(left, image_width - width))
    bottom = min(max(bottom, _get_caption_height(image) + height), image_height)
    cv2.rectangle(image, (left, bottom - height), (left + width - 1, bottom - 1), color, cv2.FILLED)
    origin = left + padding, bottom - padding
    cv2.putText(image, text, origin, _FONT, font_scale, (0, 0, 0), thickness, cv2.LINE_AA)


def _convert_to_drawable(text: str) -> str:
    """Return `text` on one line. For an ASCII font, accents are removed and other characters become `?`."""
    text = " ".join(text.split())
    if _HAS_UNICODE_FONT:
        return unicodedata.normalize("NFC", text)
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return unaccented.encode("ascii", "replace").decode()


def _get_caption_height(image: Array) -> int:
    return max(16, int(min(image.shape[:2])) // 12)


def _get_line_width(image: Array) -> int:
    return max(1, int(min(image.shape[:2])) // 360)


def _convert_to_pixels(polygon: Polygon, region: Region, image: Array) -> Array:
    """Return the corners of `polygon` as int32 [points, 2] in `image`, which shows `region` of the frame."""
    fractions = (np.array(polygon) - region[:2]) / np.subtract(region[2:], region[:2])
    pixels: Array = (fractions * image.shape[1::-1]).round().astype(np.int32)
    return pixels
