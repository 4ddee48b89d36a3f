#!/bin/sh
# Installs the programs that cefhri and its ROS build need, and those in the arguments, if any are missing.
set -eu
PATH="$PATH:/usr/sbin"
python=$("$(dirname "$0")/find-python.sh")

missing_packages=
for program in mosquitto cmake g++ "$@"; do
    command -v "$program" >/dev/null || missing_packages="$missing_packages $program"
done
"$python" -c 'import ensurepip' 2>/dev/null || missing_packages="$missing_packages python3-venv"
"$python" -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    missing_packages="$missing_packages python3-dev"
[ -n "$missing_packages" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "These are missing:$missing_packages. Install them with your package manager and run make again." >&2
    exit 1
fi
echo "Installing with apt:$missing_packages"
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing_packages >/dev/null
