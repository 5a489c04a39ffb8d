//! Tests what a user does about a failed job: `muster why`, `logs`, `retry` and `wait`.

use std::fs;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: why_names_the_task_that_failed_first_and_not_those_killed_for_it,
    Cgroups: why_tells_of_a_step_that_ran_out_of_memory_in_a_completed_job,
    Root: files_are_read_with_the_callers_rights_and_only_owners_retry,
    Nothing: an_arrays_failures_are_grouped_and_only_they_are_retried,
    Nothing: a_retry_keeps_the_job_but_for_the_changed_options,
    Nothing: a_retry_of_a_retry_keeps_the_values_that_the_script_exports,
    Nothing: why_says_who_cancelled_the_step_that_a_script_ended_with,
    Nothing: seff_suggests_only_from_unnamed_jobs_with_the_same_script,
    Nothing: logs_finds_each_file_and_follows_it_to_the_jobs_end,
    Nothing: wait_gives_up_at_its_timeout_or_on_a_job_that_can_never_start,
}

const USER: u32 = 61001;
const OTHER: u32 = 61002;

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Submits a job and waits for it, whether or not it fails.
fn ended(cluster: &Cluster, arguments: &str) -> String {
    cluster.run(&format!("sbatch --parsable -W {arguments}")).out
}

fn why_names_the_task_that_failed_first_and_not_those_killed_for_it() {
    let cluster = Cluster::start();
    let task = r"[ $SLURM_PROCID = 3 ] || exec sleep 60; printf 'lost \033[2J\n' >&2; ulimit -c 0; kill -SEGV $$";
    fs::write(cluster.path("task"), task).unwrap();
    let job =
        ended(&cluster, "-N2 --ntasks-per-node=2 --wrap 'srun true; srun -K -e err-%t sh task'");
    assert_has(
        &cluster.sh(&format!("muster why {job}")),
        &[
            &format!("Step {job}.1 (\"sh\") failed first"),
            "rank 3 on n2 was killed by SIGSEGV.",
            "against a limit of 200M.",
            "/err-3:\n  | lost \\u{1b}[2J\n",
            "What to change: the program used an invalid address",
        ],
    );
    let past = cluster.sh(&format!("muster at end why {job}"));
    assert!(past.contains("rank 3 on n2") && !past.contains("err-3:"), "{past}");

    let job = ended(&cluster, "-o out --wrap 'srun ./missing; rm out; mkfifo out'");
    assert_has(
        &cluster.sh(&format!("muster why {job}")),
        &["is COMPLETED", "could not execute its program: No such file", "not a regular file"],
    );
}

fn why_tells_of_a_step_that_ran_out_of_memory_in_a_completed_job() {
    let cluster = Cluster::start();
    let job = ended(&cluster, "-w n1 --mem=500 --wrap 'srun --mem=30 tail /dev/zero; true'");
    assert_eq!(cluster.account(&job, "State"), "COMPLETED");
    assert_has(
        &cluster.sh(&format!("muster why {job}")),
        &[
            "rank 0 on n1 ran out of memory",
            "against a limit of 30M.",
            "in the step's srun, such as --mem=60M.",
        ],
    );
}

fn files_are_read_with_the_callers_rights_and_only_owners_retry() {
    let cluster = Cluster::start();
    let script = "umask 077; sbatch --parsable -W -o out --wrap 'echo hidden-$((6*7)); exit 1'";
    let job = cluster.run_as(USER, script).out;
    let both = format!("muster why {job}; muster logs {job} 2>&1");
    assert_has(&cluster.run_as(USER, &both).out, &["  | hidden-42\n"]);
    let others = cluster.run_as(OTHER, &both).out;
    assert!(others.contains("Permission denied") && !others.contains("hidden-42"), "{others}");

    cluster.sh("echo roots-own >private; ln -sf private out");
    let roots = cluster.run(&both).out;
    assert!(
        roots.contains("not belong to the job's owner") && !roots.contains("roots-own"),
        "{roots}"
    );
    assert_has(&cluster.run(&format!("muster retry {job}")).err, &["only its owner can retry it"]);
}

fn an_arrays_failures_are_grouped_and_only_they_are_retried() {
    let cluster = Cluster::start();
    let script =
        "[ -e mended ] || case $SLURM_ARRAY_TASK_ID in 1|4) exit 3;; 2) kill -ABRT $$;; esac";
    let array = ended(&cluster, &format!("-a 0-5%4 --wrap 'ulimit -c 0; {script}'"));
    assert_has(
        &cluster.sh(&format!("muster why {array}")),
        &["has 3 COMPLETED, 3 FAILED.\n  2 tasks, exit code 3: 1,4\n  1 task, SIGABRT: 2\n"],
    );
    let again = cluster.sh(&format!("touch mended; muster retry {array} --parsable -W"));
    let ran = cluster.sh(&format!("sacct -XnP -j {again} -o JobID | cut -d_ -f2 | sort | xargs"));
    assert_eq!(ran, "1 2 4");
    assert_has(&cluster.run(&format!("muster retry {again}")).err, &["no task of job"]);
}

fn a_retry_keeps_the_job_but_for_the_changed_options() {
    let cluster = Cluster::start();
    let script = "#!/bin/sh\n#SBATCH --mem-per-cpu=10 -c2 -t5 -o out-%j\n\
                  echo $1 $WORD $SLURM_MEM_PER_NODE/$SLURM_MEM_PER_CPU $SLURM_CPUS_PER_TASK; exit 1\n";
    fs::write(cluster.path("script"), script).unwrap();
    let parent = cluster.started("", "true");
    assert_has(&cluster.run(&format!("muster retry {parent}")).err, &["has not ended yet"]);
    let submit = format!("WORD=old sbatch --parsable -H -d afterok:{parent} script argument");
    let job = cluster.sh(&submit);
    cluster.run(&format!("rm script; touch go; scontrol release {job}; muster wait {job}"));
    let output = |options: &str| {
        let ran =
            cluster.run(&format!("cd /; WORD=new muster retry --parsable {job} -W {options}"));
        (cluster.read(format!("out-{}", ran.out)), ran.err)
    };
    assert_eq!(output("--mem=50"), ("argument old 50/ 2".into(), String::new()));

    cluster.sh("muster log erase --environments");
    let (printed, said) = output("-c3");
    assert_eq!(printed, "argument new /10 3");
    assert_has(&said, &["is no longer kept, so yours is used"]);
    cluster.sh(&format!("muster log erase --job {job}"));
    assert_has(&output("").1, &["was erased or is no longer kept"]);
}

fn a_retry_of_a_retry_keeps_the_values_that_the_script_exports() {
    let cluster = Cluster::start();
    let script = "#!/bin/sh\n#SBATCH --export=ALL,RATE=3\necho $RATE >rate-$SLURM_JOB_ID\n";
    fs::write(cluster.path("script"), script).unwrap();
    let first = ended(&cluster, "script");
    let second = cluster.sh(&format!("muster retry {first} --parsable -W"));
    cluster.sh("muster log erase --environments");
    let third = cluster.sh(&format!("muster retry {second} --parsable -W"));
    assert_eq!(cluster.read(format!("rate-{third}")), "3");
}

fn why_says_who_cancelled_the_step_that_a_script_ended_with() {
    let cluster = Cluster::start();
    let job = cluster.submit("--wrap 'srun sh -c \"touch up; exec sleep 60\"'");
    wait_for(true, || cluster.path("up").exists());
    cluster.run(&format!("scancel {job}.0; muster wait {job}"));
    let said = cluster.sh(&format!("muster why {job}"));
    assert_has(&said, &[&format!("Its last step, {job}.0, was cancelled by ")]);
    assert!(!said.contains("What to change"), "{said}");
}

fn seff_suggests_only_from_unnamed_jobs_with_the_same_script() {
    let cluster = Cluster::start();
    let seff_of = |line: &str| {
        let job = ended(&cluster, &format!("--wrap '{line}'"));
        cluster.sh(&format!("seff {job}"))
    };
    seff_of("true");
    let other = seff_of("echo other");
    assert!(!other.contains("Suggested"), "{other}");
    assert_has(&seff_of("true"), &["(from 2 runs of this job)"]);
}

fn logs_finds_each_file_and_follows_it_to_the_jobs_end() {
    let cluster = Cluster::start();
    let logs = |words: &str| cluster.run(&format!("muster logs {words} | sed 's,/.*/,,'"));
    let options = "-a 1-2 -J a -w n1 -o logs/%x-%3a-%N.out -e %A_%a.err";
    let array = ended(&cluster, &format!("{options} --wrap 'echo out; printf err >&2'"));
    assert_eq!(
        logs(&format!("{array}_2")).out,
        format!("==> a-002-n1.out <==\nout\n==> {array}_2.err <==\nerr")
    );
    assert_eq!(logs(&array).out.lines().count(), 8);

    let steps = "srun -o one-%J echo all; srun -o each-%N-%t printenv SLURM_PROCID";
    let job = ended(&cluster, &format!("-N2 -o /dev/null --wrap '{steps}'"));
    assert_has(&logs(&job).err, &["has no output file: it writes to /dev/null"]);
    assert_eq!(logs(&format!("{job}.0")).out, "all\nall");
    assert_eq!(logs(&format!("{job}.1")).out, "==> each-n1-0 <==\n0\n==> each-n2-1 <==\n1");

    let script =
        "echo run ${SLURM_RESTART_COUNT:-0}; until [ -e go ]; do sleep 0.05; done; echo end";
    let job = cluster.submit(&format!("-H --open-mode=truncate --wrap '{script}'"));
    assert_has(&logs(&job).err, &["has not started yet"]);
    let mut follower =
        cluster.shell(&format!("muster logs -f {job} >seen 2>said")).spawn().unwrap();
    cluster.sh(&format!("scontrol release {job}"));
    wait_for("run 0", || cluster.read("seen"));
    cluster.sh(&format!("scontrol requeuehold {job}"));
    cluster.wait_state(&job, "PENDING");
    cluster.sh(&format!(
        "touch go; scontrol update JobId={job} StartTime=now; scontrol release {job}"
    ));
    assert!(follower.wait().unwrap().success());
    let seen = cluster.read("seen");
    assert!(seen.starts_with("run 0\n") && seen.ends_with("\nrun 1\nend"), "{seen}");
    assert_has(&cluster.read("said"), &["was truncated"]);
}

fn wait_gives_up_at_its_timeout_or_on_a_job_that_can_never_start() {
    let cluster = Cluster::start();
    assert_eq!(cluster.run("muster wait --me").code, 0);
    let parent = cluster.started("", "exit 3");
    let child = cluster.submit(&format!("-d afterok:{parent} --wrap true"));
    let late = cluster.run("muster wait --me --timeout 0");
    assert_eq!(late.code, 124);
    assert_has(
        &late.err,
        &[&format!("job {parent} is RUNNING"), &format!("job {child} is PENDING")],
    );

    let stuck = cluster.run(&format!("touch go; muster wait {parent} {child}"));
    assert_eq!(stuck.code, 125);
    assert_has(&stuck.err, &["can never start as it stands (DependencyNeverSatisfied)"]);
    assert_eq!(cluster.run(&format!("muster wait --timeout 0 {parent}")).code, 3);
}
