#!/usr/bin/env bash
# Runs a container on a task's view of this project. The host mounts, so the container needs no
# /dev/fuse and no privilege, and never sees the token.
#
#   container.sh TASK [OPTION...] IMAGE [COMMAND...]
#
#   container.sh fix debian:12 make                                    Podman
#   ENGINE=docker container.sh fix debian:12 make                      Docker; run it as root
#   ENGINE='podman --runtime runsc' container.sh fix debian:12 make    gVisor
set -euo pipefail
task=$1
folder=$(mktemp -d)
mkdir "$folder/workspace"
trap 'kill "${mount:-}" 2>/dev/null && wait "$mount"; rmdir "$folder/workspace" "$folder"' EXIT

token=$(leasefs grant --name "$task")
leasefs mount --token-file <(echo "$token") "$folder/workspace" &
mount=$!
until mountpoint -q "$folder/workspace"; do kill -0 "$mount"; sleep 0.02; done

${ENGINE:-podman} run --rm --network none --cap-drop all --security-opt no-new-privileges \
  --volume "$folder/workspace:/workspace" --workdir /workspace "${@:2}"
