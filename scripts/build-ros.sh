#!/bin/sh
# Builds the messages and nodes. Usage: build-ros.sh [VENV BUILD INSTALL]; by default .venv, into ros2_ws.
set -eu
cd "$(dirname "$0")/../ros2_ws"
venv_directory=$(cd "${1:-../.venv}" && pwd)
build_directory=${2:-build}
export PATH="$venv_directory/bin:$PATH"
if [ -z "${ROS_DISTRO:-}" ]; then
    export AMENT_PREFIX_PATH="$venv_directory" CMAKE_PREFIX_PATH="$venv_directory"
fi

# The nodes run under whichever Python runs colcon, so it has to be the one that has cefhri.
python -m colcon --log-base "$build_directory/log" build --base-paths src --merge-install \
    --build-base "$build_directory" --install-base "${3:-install}" \
    --cmake-args --no-warn-unused-cli -Wno-dev \
    -DBUILD_TESTING=OFF "-DPython3_EXECUTABLE=$venv_directory/bin/python" "-DPYTHON_EXECUTABLE=$venv_directory/bin/python"
