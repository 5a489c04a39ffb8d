# shellcheck shell=bash
# What the guest's tests share.
set -euo pipefail

fail() {
    echo "FAILED: $*"
    [[ ${MUSTER_DIR-} ]] && timeout 30 sacct -X --format=JobID,JobName,State,ExitCode | tail -n 20
    exit 1
}

# expect WHAT ACTUAL PATTERN
expect() {
    # shellcheck disable=SC2053
    [[ $2 == $3 ]] || fail "$1 is '$2', and should be '$3'"
}

# Waits for a command to succeed. The bound allows for emulation on a busy machine.
await() {
    local deadline=$((SECONDS + 240))
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"
        sleep 0.3
    done
}

check() {
    "$1"
    echo "ok ${1//_/ }"
}

# up FOLDER [OPTION...]
up() {
    muster up --dir "$@" 2>/tmp/up.out || fail "muster up"
    # shellcheck disable=SC1091
    source "$1/env"
}

# Under systemd: starts the shipped units, and links the commands as the package does.
start_units() {
    local name
    for name in sacct sbatch squeue srun; do ln -s muster "/bin/$name"; done
    mkdir /etc/default
    printf '%s\n' MUSTER_LISTEN=127.0.0.1:6830 MUSTER_LOG=warn >/etc/default/muster
    systemctl start services muster-controller muster-agent
}

# Submits the bash script on standard input, and prints the job's id.
submit() { { echo '#!/bin/bash' && cat; } | sbatch --parsable "$@"; }

# field JOB FIELDS
field() { sacct -X --noheader --parsable2 --jobs="$1" --format="$2"; }

has_ended() { [[ $(field "$1" End) == [0-9]* && -z $(squeue --noheader --jobs="$1") ]]; }

# ends_as JOB 'STATE|EXITCODE'
ends_as() {
    await has_ended "$1"
    expect "the end of job $1" "$(field "$1" State,ExitCode)" "$2"
}

is_gone() { [[ ! -e $1 ]]; }

kill_agent() {
    local pid
    pid=$(<"$MUSTER_DIR/pid/$1")
    kill -9 "$pid"
    await is_gone "/proc/$pid"
}

# Mounts the drive so that nothing reaches it unless a program asks.
mount_drive() {
    await test -b /dev/nvme0n1
    sysctl -q -w vm.dirty_writeback_centisecs=0 vm.dirty_background_ratio=80 vm.dirty_ratio=90
    mount -t ext4 -o noauto_da_alloc,commit=3600 /dev/nvme0n1 /drive
}
