//! `muster adopt` under a real `sshd`, which has its own mounts and its own loopback.

use std::fs;

use crate::steps::{await_ready, exit_code};
use crate::support::{Cluster, MUSTER};

crate::tests! {
    Programs(&["/usr/sbin/sshd", "ssh", "ssh-keygen", "ip", "unshare"]): a_login_needs_a_job_and_joins_it,
}

const USER: u32 = 61001;
const PAM_LINES: &str = include_str!("../../deploy/pam.d/muster-adopt");

/// Runs its arguments as the user `visitor`, through an `sshd` that lasts as long.
const VISIT: &str = r#"
set -e
mount -t tmpfs none /run
mkdir /run/sshd
mount --bind pam.d /etc/pam.d
mount --bind passwd /etc/passwd
ip link set lo up
/usr/sbin/sshd -D -f /dev/null -h "$PWD/key" -E "$PWD/sshd.log" -o ListenAddress=127.0.0.1 -o PidFile=none \
    -o UsePAM=yes -o StrictModes=no -o "AuthorizedKeysFile=$PWD/key.pub" &
trap "kill $!" EXIT
ssh -F /dev/null -i key -o BatchMode=yes -o ConnectionAttempts=30 -o StrictHostKeyChecking=no \
    -o UserKnownHostsFile=/dev/null visitor@127.0.0.1 "$@"
"#;

fn a_login_needs_a_job_and_joins_it() {
    let cluster = Cluster::start();
    let adopt =
        format!("{MUSTER} adopt --socket {}", cluster.site.root().join("run/n1.sock").display());
    fs::create_dir(cluster.path("pam.d")).unwrap();
    let lines = PAM_LINES.replace("/usr/bin/muster adopt", &adopt);
    fs::write(cluster.path("pam.d/sshd"), format!("auth required pam_permit.so\n{lines}")).unwrap();
    fs::write(cluster.path("visit"), VISIT).unwrap();
    cluster.sh(&format!(
        "ssh-keygen -q -t ed25519 -N '' -f key; chmod a+r key.pub
         {{ cat /etc/passwd; echo visitor:x:{USER}:{USER}::$PWD:/bin/sh; }} >passwd"
    ));
    let visit = |command: &str| format!("unshare --mount --net bash visit '{command}'");
    let job_on = |node| {
        let granted = cluster.run_as(USER, &format!("salloc --no-shell -w {node}")).err;
        let job = granted.rsplit(' ').next().unwrap().to_owned();
        assert_eq!(cluster.run_as(USER, &format!("srun --jobid={job} true")).code, 0);
        job
    };

    job_on("n2");
    let refused = cluster.run(&visit("echo inside"));
    assert_eq!((refused.code, refused.out.as_str()), (255, ""));
    assert!(refused.err.contains("has no active jobs on this node"), "{refused:?}");

    let job = job_on("n1");
    let cgroups = cluster.sh(&visit("cat /proc/self/cgroup"));
    if muster_agent::unenforced().is_some() {
        return;
    }
    assert!(cgroups.contains(&format!("/job-{job}.0/")), "{cgroups}");
    let mut login = cluster.shell(&visit("echo >>ready; exec sleep 300")).spawn().unwrap();
    await_ready(&cluster, 1);
    cluster.sh(&format!("scancel {job}"));
    assert_eq!(exit_code(&mut login), 255);
}
