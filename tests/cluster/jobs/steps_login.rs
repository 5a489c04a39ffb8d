//! The PAM module under a real `sshd`, which has its own mounts and its own loopback.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::jobs::steps::{await_ready, exit_code};
use crate::jobs::{private_dirs, x11};
use crate::support::trials::TestNeeds;
use crate::support::{Cluster, MUSTER, wait_for};

const TOOLS: &[&str] = &["/usr/sbin/sshd", "ssh", "ssh-keygen", "ip", "unshare", "cc"];

crate::tests! {
    Programs(TOOLS): a_login_needs_a_job_and_joins_it,
    That(has_x11_too): a_login_gets_its_jobs_tmp_and_display,
    Programs(TOOLS): a_users_environment_reaches_no_process_of_roots,
    Programs(TOOLS): only_root_logs_in_while_muster_is_missing_or_broken,
}

const USER: u32 = 61001;
const PAM_LINES: &str = include_str!("../../../deploy/pam.d/muster-adopt");
const INSTALLED_MODULE: &str = "/usr/lib/security/pam_muster.so";
/// What Debian's `/etc/pam.d/sshd` has before Muster's lines.
const STOCK_LINES: &str = "auth required pam_permit.so\nsession required pam_env.so user_readenv=1";

/// A script that runs one command as a user, through an `sshd` that is started for it.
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
    -o UserKnownHostsFile=/dev/null "$1@127.0.0.1" "$2"
"#;

/// A library that notes the uid of each process that loads it.
const MARKER: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void mark(void) {
    dprintf(open(MARKS, O_WRONLY | O_APPEND), "%d\n", (int)geteuid());
}
"#;

/// The module as cargo built it, beside this test.
fn module() -> String {
    std::env::current_exe().unwrap().with_file_name("libpam_muster.so").display().to_string()
}

/// Makes `n1` a node that the user `visitor` can ssh to, with `module` on the shipped lines.
fn set_up(cluster: &Cluster, module: &str, program: &str) {
    let socket = cluster.local.root().join("run/n1.sock");
    let module = format!("{module} program={program} socket={}", socket.display());
    let lines = PAM_LINES.replace(INSTALLED_MODULE, &module);
    fs::create_dir_all(cluster.path("pam.d")).unwrap();
    fs::write(cluster.path("pam.d/sshd"), format!("{STOCK_LINES}\n{lines}")).unwrap();
    fs::write(cluster.path("visit"), VISIT).unwrap();
    let home = cluster.path("").display().to_string();
    let users = format!("root:x:0:0::/:/bin/sh\nvisitor:x:{USER}:{USER}::{home}:/bin/sh\n");
    fs::write(cluster.path("passwd"), users + "sshd:x:61002:61002::/run/sshd:/bin/false\n")
        .unwrap();
    let script = "[ -e key ] || ssh-keygen -q -t ed25519 -N '' -f key; chmod a+r key.pub";
    assert!(cluster.shell(script).status().unwrap().success());
}

fn visit(user: &str, command: &str) -> String {
    format!("unshare --mount --net bash visit {user} '{command}'")
}

fn job_on(cluster: &Cluster, node: &str) -> String {
    let granted = cluster.run_as(USER, &format!("salloc --no-shell -w {node}")).err;
    let job = granted.rsplit(' ').next().unwrap().to_owned();
    assert_eq!(cluster.run_as(USER, &format!("srun --jobid={job} true")).code, 0);
    job
}

fn a_login_needs_a_job_and_joins_it() {
    let cluster = Cluster::start();
    set_up(&cluster, &module(), MUSTER);

    job_on(&cluster, "n2");
    let refused = cluster.run(&visit("visitor", "echo inside"));
    assert_eq!((refused.code, refused.out.as_str()), (255, ""));
    assert!(refused.err.contains("has no active jobs on this node"), "{refused:?}");

    let job = job_on(&cluster, "n1");
    let cgroups = cluster.sh(&visit("visitor", "cat /proc/self/cgroup"));
    if muster_agent::unenforced().is_some() {
        return;
    }
    assert!(cgroups.contains(&format!("/job-{job}.0/")), "{cgroups}");
    let stay = visit("visitor", "echo >>ready; exec sleep 300");
    let mut login = cluster.shell(&stay).spawn().unwrap();
    await_ready(&cluster, 1);
    cluster.sh(&format!("scancel {job}"));
    assert_eq!(exit_code(&mut login), 255);
}

fn has_x11_too() -> bool {
    [TOOLS, x11::TOOLS].into_iter().all(|tools| TestNeeds::Programs(tools).is_met())
}

fn a_login_gets_its_jobs_tmp_and_display() {
    let cluster = Cluster::start();
    let file = format!("BasePath={} AutoBasePath=true", cluster.path("base").display());
    fs::write(cluster.path("job_container.conf"), file).unwrap();
    cluster.sh(&format!(
        "echo '{}' >>slurm.conf; muster config apply slurm.conf",
        private_dirs::SETTING
    ));
    let desktop = x11::Desktop::start(&cluster);
    let task = "echo $DISPLAY $XAUTHORITY | tee /tmp/of-job; exec sleep 300";
    let line = format!("{} exec srun --x11 -w n1 -D / sh -c '{task}' >told", desktop.variables);
    let mut srun = cluster.shell(&line).uid(USER).gid(USER).spawn().unwrap();
    wait_for(true, || cluster.read("told").starts_with("localhost:"));
    let told = cluster.read("told");

    let look =
        "cat /tmp/of-job 2>/dev/null; ls $XAUTHORITY >/dev/null && echo $DISPLAY $XAUTHORITY";
    set_up(&cluster, &module(), MUSTER);
    assert_eq!(cluster.sh(&visit("visitor", look)), format!("{told}\n{told}"));
    set_up(&cluster, &format!("{} join_container=false disable_x11=1", module()), MUSTER);
    assert_eq!(cluster.sh(&visit("visitor", look)), "");
    cluster.sh(&format!("scancel --user={USER}"));
    exit_code(&mut srun);
}

fn a_users_environment_reaches_no_process_of_roots() {
    let cluster = Cluster::start();
    set_up(&cluster, &module(), MUSTER);
    fs::write(cluster.path("marker.c"), MARKER).unwrap();
    cluster.sh(r#"cc -shared -fPIC -DMARKS="\"$PWD/marks\"" -o marker.so marker.c
        install -m666 /dev/null marks
        echo "LD_PRELOAD DEFAULT=$PWD/marker.so" >.pam_environment"#);
    job_on(&cluster, "n1");
    assert_eq!(cluster.sh(&visit("visitor", "echo inside")), "inside");
    assert_eq!(cluster.sh("sort -u marks"), USER.to_string());
}

fn only_root_logs_in_while_muster_is_missing_or_broken() {
    let cluster = Cluster::unstarted();
    let faults = [
        ("/nowhere/pam_muster.so", MUSTER),
        ("/etc/passwd", MUSTER),
        (&module(), "/nowhere/muster"),
        (&module(), "/bin/false"),
    ];
    for (module, program) in faults {
        set_up(&cluster, module, program);
        assert_eq!(cluster.sh(&visit("root", "echo inside")), "inside", "{module} {program}");
        let refused = cluster.run(&visit("visitor", "echo inside"));
        assert_eq!((refused.code, refused.out.as_str()), (255, ""), "{module} {program}");
    }
}
