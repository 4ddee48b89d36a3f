#!/bin/sh
# Adds the user that a container runs as. cefhri stores all its data in that user's home directory.
set -eu
useradd --system --user-group --groups video --home-dir /var/lib/cefhri --shell /usr/sbin/nologin cefhri
install -d -o cefhri -g cefhri -m 700 /var/lib/cefhri
