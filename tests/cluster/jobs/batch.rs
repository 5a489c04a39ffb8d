//! Tests a job's environment and limits, from `sbatch` to `sacct`.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Cgroups: a_job_over_its_memory_ends_and_takes_its_daemon_along,
    Nothing: a_job_inherits_functions_limits_and_bytes_that_are_not_utf8,
    Nothing: a_job_that_cannot_start_says_why,
    Nothing: history_and_scripts_outlast_checkpoints_and_restarts,
}

fn a_job_over_its_memory_ends_and_takes_its_daemon_along() {
    let cluster = Cluster::start();
    let job = cluster.submit(
        "--mem=30M --wrap '(setsid flock held sh -c \"touch forked; exec sleep 600\" &)
         until [ -e forked ]; do sleep 0.05; done; head -c 200M /dev/zero | tail'",
    );
    cluster.wait_state(&job, "OUT_OF_MEMORY");
    cluster.sh("flock --nonblock held true");
}

fn a_job_inherits_functions_limits_and_bytes_that_are_not_utf8() {
    let cluster = Cluster::start();
    let output = cluster.sh(
        r#"mkdir $'caf\xe9' && cd $'caf\xe9'
        module() { echo "loaded $1"; }; export -f module
        ulimit -Sn 321
        printf '#!/bin/bash\n# \xff\nmodule gcc; ulimit -Sn; printf %%s "$ODD$1" | od -An -tx1\n' >$'\xfe.sh'
        ODD=$'\xe9' sbatch -Q -W -o $'\xfd' $'\xfe.sh' $'\xfc'
        cat $'\xfd'"#,
    );
    assert_eq!(output, "loaded gcc\n321\n e9 fc");
}

fn a_job_that_cannot_start_says_why() {
    let cluster = Cluster::start();
    let job = cluster.submit("-o /dev/null/out --wrap true");
    cluster.wait_state(&job, "FAILED");
    let shown = cluster.sh(&format!("scontrol show job {job}"));
    assert!(
        shown.contains("Reason=JobLaunchFailure")
            && shown.contains("/dev/null/out for output: Not a directory"),
        "{shown}"
    );
    assert_eq!(cluster.sh("sinfo -h -o %T"), "idle");
}

fn history_and_scripts_outlast_checkpoints_and_restarts() {
    use muster_proto::v1::command::Action;
    use muster_proto::v1::{Cancel, JobFilter};

    let cluster = Cluster::start();
    let ended = cluster.run("sbatch --parsable -W --wrap 'exit 7'").out;
    let held = cluster.submit("-H -o out --wrap 'echo from before'");
    // Each of these is one log entry, and a checkpoint follows 1,024 of them.
    let mut client = cluster.local.client(std::time::Duration::from_secs(60)).unwrap();
    let nothing = JobFilter { names: vec!["no such job".into()], ..JobFilter::default() };
    for _ in 0..1024 {
        client
            .execute(Action::Cancel(Cancel { filter: Some(nothing.clone()), ..Cancel::default() }))
            .unwrap();
    }
    wait_for("3", || cluster.sh("find \"$MUSTER_DIR\" -name checkpoint.old | wc -l"));

    cluster.sh("muster down && muster up");
    assert_eq!(
        cluster.sh("sacct -XnP -o JobID,State,ExitCode"),
        format!("{ended}|FAILED|7:0\n{held}|PENDING|0:0")
    );
    cluster.sh(&format!("scontrol release {held}"));
    cluster.wait_state(&held, "COMPLETED");
    assert_eq!(cluster.read("out"), "from before");
    assert_eq!(cluster.run("grep -i 'rebuilding\\|dropping' \"$MUSTER_DIR\"/output/*").out, "");
}
