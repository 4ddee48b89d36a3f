#!/bin/sh
# Prints a requirement that keeps NumPy at the major version that a sourced ROS 2 has. The system's OpenCV and
# SciPy, and NVIDIA's wheels for a Jetson, are built for that one.
exec "$("$(dirname "$0")/find-python.sh")" -c 'import numpy; print("numpy==%s.*" % numpy.__version__.split(".")[0])'
