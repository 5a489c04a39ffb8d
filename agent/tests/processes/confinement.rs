//! What confines a job: its user, its cgroup, and its supervisor where there is no cgroup.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use muster_proto::v1::outcome::Kind::{JobFault, NodeFault, Ran};

use crate::rig::{AgentRig, LaunchParts, NOBODY, nobody, status, wait_until};

crate::tests! {
    Nothing: what_a_script_leaves_is_killed,
    Nothing: an_ordinary_users_agent_runs_only_their_jobs,
    Root: a_job_runs_as_its_owner,
    Root: files_are_opened_as_the_owner,
    Root: only_a_spool_that_users_cannot_reach_is_the_nodes_fault,
    Cgroups: oom_kill_step_ends_a_job_as_a_whole,
    Cgroups: cached_files_are_neither_fatal_nor_counted,
    Cgroups: a_job_is_pinned_if_the_machine_has_the_declared_cpus,
    Nothing: usage_counts_memory_and_cpu_time,
}

const DAEMON: &str = "(setsid bash -c 'echo $$ >daemon; exec sleep 600' &)
    until [[ -s daemon ]]; do sleep 0.01; done";

fn what_a_script_leaves_is_killed() {
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        let outcome = rig.run(rig.job(1, DAEMON));
        assert_eq!((status(&outcome), outcome.unkillable), ((Ran, 0, 0), false));
        assert!(!rig.is_alive("daemon"));
    }
}

fn an_ordinary_users_agent_runs_only_their_jobs() {
    let rig = AgentRig::unprivileged();
    let mut job = rig.job(1, "true");
    job.owner.as_mut().unwrap().uid += 1;
    let outcome = rig.run(job);
    assert_eq!(outcome.kind(), JobFault);
    assert!(outcome.detail.contains("not as root"), "{}", outcome.detail);
    assert!(!rig.path("out").exists());
}

fn a_job_runs_as_its_owner() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, "id -u; id -G; stat -c '%u %a' $0; ls $(dirname $0) 2>/dev/null");
    job.owner = Some(nobody());
    rig.run(job);
    assert_eq!(rig.read("out"), "65534\n65534\n65534 500\n");
    assert_eq!(fs::metadata(rig.path("out")).unwrap().uid(), NOBODY);
}

fn files_are_opened_as_the_owner() {
    let rig = AgentRig::new();
    fs::write(rig.path("roots"), "kept\n").unwrap();
    symlink("roots", rig.path("out")).unwrap();
    let mut job = rig.job(1, "true");
    job.owner = Some(nobody());
    assert!(rig.run(job).detail.ends_with("for output: Permission denied"));

    // The line about the job's end is written as the owner too.
    let mut job = rig.job(2, "ln -sf roots second; echo >ready; exec sleep 600");
    job.owner = Some(nobody());
    job.spec().stdout = "second".into();
    rig.launch(job);
    rig.await_file("ready");
    rig.stop(2, muster_proto::v1::stop::Cause::Cancelled);
    assert_eq!(status(&rig.outcome()), (Ran, 0, 15));
    assert_eq!(rig.read("roots"), "kept\n");
}

fn only_a_spool_that_users_cannot_reach_is_the_nodes_fault() {
    let rig = AgentRig::new();
    let chmod = |name, mode| fs::set_permissions(rig.path(name), Permissions::from_mode(mode));
    // An owner can spoil their script while the job waits for its input.
    nix::unistd::mkfifo(&rig.path("in"), nix::sys::stat::Mode::S_IROTH).unwrap();
    chmod("in", 0o666).unwrap();
    let mut job = rig.job(1, "true");
    job.owner = Some(nobody());
    job.spec().stdin = "in".into();
    rig.launch(job);
    wait_until("the output file", || rig.path("out").exists());
    chmod("spool/1.0/slurm_script", 0).unwrap();
    fs::write(rig.path("in"), "").unwrap();
    assert_eq!(rig.outcome().kind(), JobFault);

    chmod("spool", 0o700).unwrap();
    let mut job = rig.job(2, "true");
    job.owner = Some(nobody());
    assert_eq!(rig.run(job).kind(), NodeFault);
}

fn oom_kill_step_ends_a_job_as_a_whole() {
    let rig = AgentRig::new();
    let mut job = rig.job(1, &format!("{DAEMON}; head -c 200M /dev/zero | tail; sleep 600"));
    job.share().memory_mib = 30;
    job.spec().oom_kills_step = Some(true);
    let outcome = rig.run(job);
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 9), true));
    assert!(!rig.is_alive("daemon"));
    assert!(rig.read("out").contains("oom-kill event(s) in StepId=1.batch"));
}

fn cached_files_are_neither_fatal_nor_counted() {
    let rig = AgentRig::new();
    // The temporary folder may be a tmpfs, whose files are memory.
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let write = "dd if=/dev/zero bs=1M count=100 oflag=dsync";
    let mut job = rig.job(1, &format!("{write} of='{}/file'", disk.path().display()));
    job.share().memory_mib = 80;
    let outcome = rig.run(job);
    assert_eq!((status(&outcome), outcome.out_of_memory), ((Ran, 0, 0), false));
    assert!(outcome.usage.unwrap().peak_memory_bytes < 30 << 20, "{outcome:?}");
}

fn a_job_is_pinned_if_the_machine_has_the_declared_cpus() {
    let rig = AgentRig::new();
    let allowed = "grep Cpus_allowed_list /proc/self/status";
    rig.run(rig.job(1, allowed));
    assert!(rig.read("out").split_whitespace().last().unwrap().parse::<u32>().is_ok());

    let mut job = rig.job(2, allowed);
    job.site().node.as_mut().unwrap().cpus = 16_384;
    rig.run(job);
    assert!(fs::read_to_string("/proc/self/status").unwrap().contains(&rig.read("out")));
}

fn usage_counts_memory_and_cpu_time() {
    // Fields 14 and 15 are the shell's CPU time, in hundredths of a second.
    let script = "head -c 40M /dev/zero | tail >/dev/null
        until read -a stat </proc/$$/stat; ((stat[13] + stat[14] >= 20)); do :; done";
    for rig in [AgentRig::new(), AgentRig::unprivileged()] {
        let usage = rig.run(rig.job(1, script)).usage.unwrap();
        assert!(usage.user_us + usage.system_us >= 190_000, "{usage:?}");
        assert!((39 << 20..100 << 20).contains(&usage.peak_memory_bytes), "{usage:?}");
    }
}
