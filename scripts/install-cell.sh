#!/bin/sh
# Installs a cell from this checkout into PREFIX: a virtual environment, and the nodes built for it.
# Usage: install-cell.sh PREFIX [EXTRA [PIP ARGUMENT...]], with ROS 2 sourced. PYTHON selects the interpreter.
set -eu
source_directory=$(cd "$(dirname "$0")/.." && pwd)
prefix=$(realpath -m "${1:?Give the directory to install into, such as ~/cefhri-cell.}")
extra=${2:-cell}
shift $(($# < 2 ? $# : 2))
# ONNX Runtime's two builds would overwrite each other's files.
case $extra in
*cell-gpu*) conflicting_runtime=onnxruntime conflicting_extra=cell ;;
*) conflicting_runtime=onnxruntime_gpu conflicting_extra=cell-gpu ;;
esac
if ls -d "$prefix"/venv/lib/*/site-packages/"$conflicting_runtime"-*.dist-info >/dev/null 2>&1; then
    echo "$prefix was installed with $conflicting_extra. Give that after the directory, or delete the directory first." >&2
    exit 1
fi
python=$("$source_directory/scripts/find-python.sh")
if ! "$python" -c 'import rclpy' 2>/dev/null; then
    echo "$python finds no rclpy. Source ROS 2 first, as in: source /opt/ros/jazzy/setup.bash" >&2
    exit 1
fi

# ROS keeps some of its Python dependencies in the system's site-packages.
"$python" -m venv --system-site-packages "$prefix/venv"
set -- "$("$source_directory/scripts/ros-numpy.sh")" "$@"
# Ubuntu 22.04's pip would build with the system's old packages.
"$prefix/venv/bin/python" -m pip install --quiet --upgrade pip "$@"
"$prefix/venv/bin/python" -m pip install --quiet \
    "${source_directory}[$extra]" --requirement "$source_directory/scripts/requirements-colcon.txt" "$@"
build_directory=$(mktemp -d)
trap 'rm -r "$build_directory"' EXIT
"$source_directory/scripts/build-ros.sh" "$prefix/venv" "$build_directory" "$prefix/ros"

# colcon's setup.sh also sources the ROS that it was built on.
cat >"$prefix/setup.sh" <<END
COLCON_CURRENT_PREFIX="$prefix/ros"
. "$prefix/ros/setup.sh"
export PATH="$prefix/venv/bin:\$PATH"
END
install "$source_directory/scripts/run-cell.sh" "$prefix/run-cell"
echo "Installed. To use it, run: . $prefix/setup.sh"
