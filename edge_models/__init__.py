"""Video input, the ViT and its adapters, training, export and streaming inference. No ROS, no MQTT."""

import os

# ONNX Runtime sends telemetry about each loaded model and the machine. It reads this variable only once.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The size limit of a frame or an image, which is above 16K video. OpenCV too reads its variable only once.
MAX_PIXELS = 140_000_000
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))
