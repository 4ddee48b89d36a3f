#!/bin/sh
# Prints the interpreter to install with: PYTHON, or the one that a sourced ROS 2 was built for,
# or the one in .python-version, or else python3.
set -eu
ros_python=$(printf %s "${ROS_DISTRO:+${PYTHONPATH:-}}" | grep -o 'python3\.[0-9]*' | head -n 1)
pinned_python=python$(cat "$(dirname "$0")/../.python-version")
echo "${PYTHON:-$(command -v "${ros_python:-$pinned_python}" || echo python3)}"
