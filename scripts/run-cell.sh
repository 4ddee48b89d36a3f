#!/bin/sh
# The entry point of a container or a service. Runs its arguments as a command, or else the cell that CEFHRI_* describe.
# install-cell.sh installs it beside setup.sh.
set -e
# shellcheck source=/dev/null
. "$(dirname "$0")/setup.sh"
[ $# = 0 ] || exec "$@"

set -- "cell:=${CEFHRI_CELL:?Set it to the name of this cell.}"
[ -z "$CEFHRI_IMAGE_TOPIC" ] || set -- "$@" "image_topic:=$CEFHRI_IMAGE_TOPIC"
[ -z "$CEFHRI_PAGE_PORT" ] || set -- "$@" "page_port:=$CEFHRI_PAGE_PORT"
exec ros2 launch --noninteractive cefhri cell.launch.py "$@"
