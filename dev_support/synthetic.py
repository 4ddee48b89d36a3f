"""Small synthetic frames, videos, datasets and config files."""

import numpy as np
import yaml

from edge_models.video.encoding import encode_mp4

FRAME_SIZE = 32
COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
"""The actions of the synthetic data, each with the RGB value of its square."""


def make_frames(color, count=10, seed=0, size=FRAME_SIZE):
    """Return uint8 RGB [count, size, size, 3]: a square of `color` that moves at random over grey."""
    rng = np.random.default_rng(seed)
    frames = np.full((count, size, size, 3), rng.integers(90, 150), np.uint8)
    side = 3 * size // 4
    for frame in frames:
        top, left = rng.integers(0, size // 4, 2)
        frame[top : top + side, left : left + side] = COLORS[color]
    return frames


def write_video(path, frames, rate_hz=5):
    """Encode `frames` as an MP4 file at `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_mp4(frames, rate_hz))
    return path


def write_dataset(root, clips_per_label, first_seed):
    """Write a dataset with one subdirectory of videos for each of `COLORS`, and return `root`."""
    for label_index, color in enumerate(COLORS):
        for clip_index in range(clips_per_label):
            frames = make_frames(color, seed=first_seed + 100 * label_index + clip_index)
            write_video(root / color / f"s{clip_index:02d}_1.mp4", frames)
    return root


def write_config(directory, backbone, **settings):
    """Write a `plant.yaml` whose actions are `COLORS`, and return its path. `settings` replace its keys."""
    fields = {
        "actions": list(COLORS),
        "data_dir": "data",
        "model": {"backbone": str(backbone)},
        "page": {"port": 0},
        **settings,
        # The synthetic videos show no people.
        "cell": {"framing": "frame", **settings.get("cell", {})},
    }
    path = directory / "plant.yaml"
    path.write_text(yaml.safe_dump(fields, sort_keys=False))
    return path
