#!/bin/bash
# What the deployment tests share: their namespaces, the manual's steps, and a steady user.
# shellcheck disable=SC2029

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck disable=SC2034
root=$(realpath "$here/../..")
# shellcheck source=tests/deploy/hosts.sh
source "$here/hosts.sh"

# confine PATH...: starts the test again with these arguments, in namespaces and an empty folder that end with it.
confine() {
    if [ "$PPID" != 1 ] || [ -z "${DEPLOY_WORK-}" ]; then
        mapfile -t paths < <(realpath "$0" "$@")
        # The first process stays to reap orphans.
        DEPLOY_WORK=/mnt exec timeout 900 unshare --pid --fork --kill-child --mount-proc --net \
            bash -c '"$@"; exit' deploy "${paths[@]}"
    fi
    PATH=$here/bin:$PATH
    mount -t tmpfs none "$DEPLOY_WORK"
    cd "$DEPLOY_WORK" || exit
    trap '[ $? = 0 ] || tail -n 15 steps.log hosts/*/var/log/muster-*' EXIT
}

step() { printf '%4d s  %s\n' "$SECONDS" "$*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# await SECONDS COMMAND...
await() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || fail "waited in vain for: $*"
        sleep 0.2
    done
}

# follow PAGE [HEADING]: runs the shell blocks of a page of the manual, or of one section.
follow() {
    awk -v heading="${2-}" '/^## / { wanted = !heading || $0 == "## " heading }
        /^```/ { inside = $0 == "```sh"; next } inside && wanted' "$1" >steps
    [ -s steps ] || fail "$* has no steps"
    bash -exo pipefail steps &>>steps.log </dev/null
}

# refused TEXT HOST COMMAND...
refused() {
    ! ssh "${@:2}" &>refusal || fail "not refused: ${*:3}"
    grep -q "$1" refusal || fail "${*:3} => $(cat refusal)"
}

# is JOB STATE
is() { [ "$(ssh login sacct -XnP -j "$1" -o State)" = "$2" ]; }

leader() { ssh login muster status | awk '$2 == "leader" { print $1 }'; }

start_load() {
    scp "$here/load" login:/tmp/
    : >submitted
    ssh login bash /tmp/load >>submitted 2>failures &
    load=$!
    let_it_work
}

has_submitted() { (($(wc -l <submitted) >= $1)); }
let_it_work() { await 120 has_submitted $(($(wc -l <submitted) + 10)); }

stop_load() {
    ssh login touch /tmp/stop
    wait "$load"
    [ ! -s failures ] || fail "commands failed: $(cat failures)"
}

queue_is_empty() { [ -z "$(ssh login squeue -h)" ]; }

# check_load CONTROLLER: each job of the load has run once, and the cluster is sound.
check_load() {
    await 300 queue_is_empty
    diff <(sort submitted) <(cat hosts/n?/var/tmp/marks | sort) || fail "jobs were lost or doubled"
    diff <(sort submitted) <(ssh login sacct -XDnP -s CD -S 2000-01-01 -E now --name load -o JobID | sort) ||
        fail "the accounting differs"
    ssh "$1" 'muster log verify && muster doctor' | tee report
    ! grep -q '^warn  \(releases\|nodes\|quorum\)' report || fail "the doctor has doubts"
}
