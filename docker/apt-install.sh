#!/bin/sh
# Installs packages from another apt repository. Usage: apt-install.sh KEY_URL "URL SUITE" PACKAGE...
set -eu
export DEBIAN_FRONTEND=noninteractive
key_name=$(basename "$1" .asc)
apt-get update
apt-get install -y --no-install-recommends ca-certificates curl
curl -fsSL "$1" -o "/usr/share/keyrings/$key_name.asc"
echo "deb [signed-by=/usr/share/keyrings/$key_name.asc] $2 main" >"/etc/apt/sources.list.d/$key_name.list"
shift 2
apt-get update
apt-get install -y --no-install-recommends "$@"
rm -rf /var/lib/apt/lists/*
