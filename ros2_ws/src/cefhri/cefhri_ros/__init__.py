"""The ROS 2 nodes of a cell. They convert messages and call the `cefhri` package."""
