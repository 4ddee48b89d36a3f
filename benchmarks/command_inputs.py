"""The synthetic inputs that commands.py and recordings.py share: a config, a model and a long video."""

from collections.abc import Iterable
from pathlib import Path

import av
import yaml

from cefhri.config.settings import Config, load_config
from cefhri.demo import workcell
from cefhri.recognition.recognizer import Recognizer
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.schema import Array


def write_config(path: Path) -> Config:
    """Write and load a whole-frame config for the demo's moving actions, with its data beside `path`."""
    settings = {"data_dir": "plant", "actions": list(workcell.MOVING_ACTIONS), "cell": {"framing": "frame"}}
    path.write_text(yaml.safe_dump(settings))
    return load_config(path)


def write_base_model(model_directory: Path, config: Config) -> None:
    """Save the base model of `config`, and build its ONNX graph so that no timed command has to."""
    base_model = load_or_build_base_model(config.model_spec)
    base_model.save(model_directory)
    # Creating a recognizer puts the graph in the build cache.
    Recognizer(base_model, config.cell)


def write_looped_video(
    path: Path, frames: Iterable[Array], frame_rate_hz: int, duration_s: int, encoder_options: dict[str, str]
) -> None:
    """Encode `frames` once as H.264, and repeat the packets in whole loops until they cover `duration_s`.

    `frames` are uint8 RGB [height, width, 3], and `encoder_options` are FFmpeg's options for libx264.
    """
    # One thread encodes one slice for each frame, as cameras do. Several slices would decode in parallel.
    options = {"preset": "veryfast", "threads": "1", **encoder_options}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", frame_rate_hz, options)
        packets = []
        for rgb in frames:
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            packets += stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24"))
        packets += stream.encode()
        # Each packet holds one frame, and timestamps count frames.
        for frame_offset in range(0, duration_s * frame_rate_hz, len(packets)):
            for packet in packets:
                shifted_packet = av.Packet(bytes(packet))
                shifted_packet.stream = stream
                shifted_packet.time_base = packet.time_base
                shifted_packet.is_keyframe = packet.is_keyframe
                shifted_packet.pts = (packet.pts or 0) + frame_offset
                shifted_packet.dts = (packet.dts or 0) + frame_offset
                container.mux(shifted_packet)
