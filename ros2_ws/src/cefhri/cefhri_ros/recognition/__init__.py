"""The ROS interfaces of a configured recognizer node."""
