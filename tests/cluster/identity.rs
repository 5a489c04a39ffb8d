//! Users are who the kernel says, and what is theirs stays theirs.

use crate::support::Cluster;

crate::tests! {
    Root: a_job_runs_as_its_submitter_whatever_the_environment_claims,
    Root: a_user_has_no_power_over_the_jobs_of_another,
    Nothing: secrets_stay_out_of_the_log,
}

const OWNER: u32 = 61001;
const OTHER: u32 = 61002;

fn a_job_runs_as_its_submitter_whatever_the_environment_claims() {
    let cluster = Cluster::start();
    let job = cluster
        .run_as(OWNER, "USER=root LOGNAME=root sbatch --parsable -W -o out --wrap 'id -u; id -G'")
        .out;
    assert_eq!(cluster.read("out"), format!("{OWNER}\n{OWNER}"));
    assert_eq!(cluster.account(&job, "UID"), OWNER.to_string());
    assert_eq!(cluster.sh("stat -c %u out"), OWNER.to_string());
}

fn a_user_has_no_power_over_the_jobs_of_another() {
    let cluster = Cluster::start();
    let job =
        cluster.run_as(OWNER, "TOKEN=hush-env sbatch --parsable -H --wrap 'echo hush-script'").out;
    let denied = [
        format!("scancel {job}"),
        format!("scontrol release {job}"),
        format!("scontrol write batch_script {job} -"),
        "scontrol update NodeName=n1 State=DOWN Reason=mine".to_owned(),
        "sbatch --nice=-5 --wrap true".to_owned(),
    ];
    for command in denied {
        let ran = cluster.run_as(OTHER, &command);
        assert!(ran.code != 0 && !ran.out.contains("hush"), "{command}: {ran:?}");
    }
    cluster.run_as(OTHER, &format!("scancel -u {OWNER}; scancel -n wrap"));
    let search = cluster.run_as(
        OTHER,
        "{ scontrol show job; sacct -j 1 -B; sacct -j 1 --env-vars; sacct -a -o all; } | grep hush
         grep -rl hush \"$MUSTER_DIR\"/{ctl?,spool,output}",
    );
    assert_eq!(search.out, "");
    assert_eq!(cluster.sh("squeue -h -o '%T %r'"), "PENDING JobHeldUser");

    assert!(
        cluster
            .run_as(OWNER, &format!("scontrol write batch_script {job} -"))
            .out
            .contains("hush-script")
    );
    assert_eq!(cluster.run_as(OWNER, &format!("scancel {job}")).code, 0);
    assert_eq!(cluster.account(&job, "State"), format!("CANCELLED by {OWNER}"));
}

fn secrets_stay_out_of_the_log() {
    let cluster = Cluster::start();
    cluster.sh(
        "printf '#!/bin/sh\\n: hush-script\\n' >job; TOKEN=hush-env sbatch -W job hush-argument",
    );
    let leader = cluster.leader();
    let found = |folder| {
        cluster
            .run(&format!("grep -raoh 'hush-[a-z]\\{{3\\}}' \"$MUSTER_DIR\"/{folder} | sort -u"))
            .out
    };
    assert_eq!(found("ctl?/{log,derived}".to_owned()), "");
    assert_eq!(found(format!("{leader}/attachments")), "hush-arg\nhush-env\nhush-scr");
}
