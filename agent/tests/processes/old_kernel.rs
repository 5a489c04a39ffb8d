//! What a kernel as old as RHEL 8's lacks, and a seccomp filter cannot take away. For the system
//! calls, CI runs all these tests again under `tests/deploy/old_kernel.py`.

use std::process::Command;

use muster_proto::v1::outcome::Kind::Ran;

use crate::rig::{AgentRig, status};

crate::tests! {
    Unified: without_cgroup_kill_a_job_that_keeps_forking_is_killed,
}

/// Runs a command that sees only cgroup v2, and stays in the same cgroup.
pub fn on_cgroup_v2() -> Command {
    let mut command = Command::new("unshare");
    let script = r#"test -e $0/cgroup.procs || mount -t cgroup2 none $0 && exec "$@""#;
    command.args(["--mount", "sh", "-c", script, "/sys/fs/cgroup"]);
    command
}

/// Whether this process sees only cgroup v2. If not, the test has passed in one that does.
fn is_on_cgroup_v2(test: &str) -> bool {
    if std::env::var_os("ON_CGROUP_V2").is_some() {
        return true;
    }
    let mut again = on_cgroup_v2();
    again.arg(std::env::current_exe().unwrap()).args(["--exact", test]).env("ON_CGROUP_V2", "1");
    let ran = again.output().unwrap();
    assert!(String::from_utf8_lossy(&ran.stdout).contains("ok. 1 passed"), "{ran:?}");
    false
}

fn without_cgroup_kill_a_job_that_keeps_forking_is_killed() {
    if !is_on_cgroup_v2("without_cgroup_kill_a_job_that_keeps_forking_is_killed") {
        return;
    }
    let rig = AgentRig::new();
    // Each process of a chain forks the next and ends, so a list of pids is always out of date.
    let script = r#"
        own=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
        [[ $own == */job-1.0/script ]] && echo "$own" >cgroup || exit
        for file in "$own"/{.,..}/cgroup.kill; do
            [[ ! -e $file ]] || mount --bind -o ro cgroup "$file" || exit
        done
        hop() { [[ -e cgroup ]] && hop & }
        (hop); (hop)
        exit 7"#;
    let outcome = rig.run(rig.job(1, script));
    assert_eq!((status(&outcome), outcome.unkillable), ((Ran, 7, 0), false));
    assert!(!std::path::Path::new(&rig.await_file("cgroup")).exists());
}
