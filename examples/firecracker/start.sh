#!/usr/bin/env bash
# Boots a microVM on a task's view of this project: start.sh TASK FOLDER
#
# FOLDER holds `vmlinux`, with FUSE and virtio vsock built in, and `root.ext4`, with `guest-init`
# and the output of packaging/guest in /sbin, an empty /workspace, and the agent at /agent.
set -euo pipefail
config=$(realpath "$(dirname "$0")/vm.json")
state=${LEASEFS_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/leasefs}
token=$(leasefs grant --name "$1")
cd "$2"
trap 'rm -f token.img v.sock v.sock_5000' EXIT

# The token travels as a disk, padded with the blanks that a token may end in.
(umask 077; printf "%-$(((${#token} / 512 + 1) * 512))s" "$token" >token.img)
# Firecracker hands a guest's connection to port N over to the Unix socket `uds_path`_N.
ln -s "$state/attach.sock" v.sock_5000
firecracker --no-api --config-file "$config"
