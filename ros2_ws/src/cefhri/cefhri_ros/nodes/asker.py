"""The asker node: one `ask` service for each camera, which answers a question about its next frame."""

import functools
import logging
import time
from argparse import Namespace
from collections import defaultdict

import numpy as np
import rclpy
from cefhri_msgs.srv import Ask
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node

from cefhri.config.cell import CellConfig
from cefhri.config.settings import Config
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.grounding.predictor import GroundingPredictor
from cefhri_ros.runtime.timers import create_wakeup_timer
from cefhri_ros.transport.camera_subscription import KEY_FRAME_TIMEOUT_S, CameraSubscription, get_header
from edge_models.errors import VideoError
from edge_models.video.bit_depth import BitDepthEstimator
from edge_models.video.camera_messages import CameraFrame
from edge_models.video.preprocessing import FramePreprocessor

IMAGE_TIMEOUT_S = 3.0
SPIN_TIMEOUT_S = 0.05

log = logging.getLogger(__name__)


class AskerNode(Node):
    """Serves `ask` for each camera."""

    def __init__(self, cell_config: CellConfig, predictor: GroundingPredictor) -> None:
        super().__init__("asker")
        self._predictor = predictor
        self._bit_depth_estimators: dict[str, BitDepthEstimator] = defaultdict(BitDepthEstimator)
        # Images arrive on a second node, because it is spun from within this node's callbacks.
        self._image_node = Node("asker_eye")
        self._image_executor = SingleThreadedExecutor()
        self._image_executor.add_node(self._image_node)
        for camera in cell_config.effective_cameras:
            preprocessor = FramePreprocessor(predictor.sampling, cell_config.get_region(camera))
            callback = functools.partial(self._on_ask_request, camera.topic, preprocessor)
            self.create_service(Ask, camera.qualify_name("ask"), callback)
        create_wakeup_timer(self)

    def _on_ask_request(
        self, image_topic: str, preprocessor: FramePreprocessor, request: Ask.Request, response: Ask.Response
    ) -> Ask.Response:
        """Answer the question about the next frame on `image_topic`, or respond with the error."""
        try:
            response.message = self._predictor.validate_question(request.question)
            frame = self._wait_for_frame(image_topic)
            pixels = preprocessor.transform_image(frame.read())
            response.answer, response.score = self._predictor.answer_question(pixels, request.question)
            response.header = get_header(frame.message)
            response.success = True
        except EXPECTED_ERRORS as error:
            response.message = format_error(error)
        return response

    def _wait_for_frame(self, image_topic: str) -> CameraFrame:
        """Return the next frame on `image_topic`.

        The subscription exists only during this call, so no frame is stale and an idle node uses no CPU.

        Raises:
            VideoError: No frame arrived in time.
        """
        frames: list[CameraFrame] = []
        errors: list[VideoError] = []
        estimator = self._bit_depth_estimators[image_topic]
        subscription = CameraSubscription(
            self._image_node, image_topic, frames.append, errors.append, estimator
        )
        try:
            start_s = time.monotonic()
            timeout_s = IMAGE_TIMEOUT_S
            while not frames and not errors and time.monotonic() - start_s < timeout_s:
                self._image_executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
                if subscription.last_message is not None:
                    timeout_s = KEY_FRAME_TIMEOUT_S
        finally:
            subscription.close()
        if frames:
            return frames[0]
        raise (
            next(iter(errors), None)
            or subscription.find_missing_package()
            or subscription.find_missing_key_frame()
            or VideoError(
                f"No image came on {subscription.topic_name} in {IMAGE_TIMEOUT_S:g} s.",
                hint="Check the camera.",
            )
        )


def run_node(config: Config, arguments: Namespace) -> None:
    """Load the model in `arguments.model`, and answer questions until interrupted."""
    model_directory = arguments.model.expanduser()
    predictor = GroundingPredictor(model_directory, "questions", config.cell)
    # The backbone loads on first use, and the first request must not wait for that.
    predictor.answer_question(np.zeros((2, 2, 3), np.uint8), "")
    node = AskerNode(config.cell, predictor)
    log.info("Answering questions with %s.", arguments.model)
    rclpy.spin(node)
