"""Forwarding Python log records to a ROS logger."""

import logging

from rclpy.logging import get_logger


class RosLogHandler(logging.Handler):
    """Writes each record to the ROS logger `logger_name`, as an error, a warning or information."""

    def __init__(self, logger_name: str) -> None:
        super().__init__()
        self._ros_logger = get_logger(logger_name)

    def emit(self, record: logging.LogRecord) -> None:
        """Log `record` with the matching ROS severity."""
        # rclpy binds each call site to one severity, so each severity needs a call of its own.
        if record.levelno >= logging.ERROR:
            self._ros_logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._ros_logger.warning(self.format(record))
        else:
            self._ros_logger.info(self.format(record))
