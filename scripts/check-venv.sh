#!/bin/sh
# Two builds of ROS, or of ONNX Runtime, cannot share one .venv.
set -eu
cd "$(dirname "$0")/.."
[ -f .venv/cefhri-setup ] || exit 0
read -r installed_ros installed_extra <.venv/cefhri-setup

if [ "$installed_ros" != "${ROS_DISTRO:-PyPI}" ]; then
    echo ".venv was made with ROS from $installed_ros, and this shell would use ${ROS_DISTRO:-PyPI}." \
        "Use a shell like the one it was made in, or run make clean first." >&2
    exit 1
fi
if [ "$installed_extra" != "${EXTRA:-$installed_extra}" ]; then
    echo ".venv was made with EXTRA=$installed_extra. Run make clean first." >&2
    exit 1
fi
