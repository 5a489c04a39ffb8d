#!/bin/bash
# Hosts on one machine. Each has its own name, network, /etc, /usr, /var, /run, /tmp and home, and no cgroups.

make_hosts() {
    local host number=0
    ip link add switch up type bridge
    for host; do echo "10.0.0.$((++number)) $host"; done >"$DEPLOY_WORK/names"
    number=0
    for host; do make_host "$host" $((++number)); done
}

address() { awk -v host="$1" '$2 == host { print $1 }' "$DEPLOY_WORK/names"; }

make_host() {
    local disk=$DEPLOY_WORK/hosts/$1
    mkdir -p "$disk"
    unshare --mount --net --uts bash -ec "$(declare -f boot); boot \"\$@\"" boot "$1" "$disk" \
        "$(dirname "${BASH_SOURCE[0]}")/systemctl.py" &
    await 30 test -s "$disk/holder"
    ip link add "to-$1" up master switch type veth peer eth0 netns "$(cat "$disk/holder")"
    # shellcheck disable=SC2029
    ssh "$1" "ip link set lo up; ip link set eth0 up; ip address add 10.0.0.$2/24 dev eth0"
}

boot() {
    local disk=$2 folder
    hostname "$1"
    for folder in etc usr var; do
        mkdir "$disk/$folder" "$disk/$folder.work"
        mount -t overlay -o "lowerdir=/$folder,upperdir=$disk/$folder,workdir=$disk/$folder.work" none "/$folder"
    done
    install -D "$3" /usr/local/sbin/systemctl
    { echo 127.0.0.1 localhost && cat "$DEPLOY_WORK/names"; } >/etc/hosts
    rm -rf /var/lib/muster /etc/muster /var/lib/apt/lists/*_*
    umount --recursive --lazy /sys/fs/cgroup
    for folder in run tmp root; do mount -t tmpfs none "/$folder"; done
    echo $$ >"$disk/holder"
    exec sleep infinity
}
