//! Tests the cases in which Slurm often surprises its users, and what Muster does in them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Root: a_missing_output_folder_is_made_as_the_user_or_named_by_why,
    Programs(&["script"]): a_person_gets_hints_and_a_script_gets_only_slurms_words,
    Nothing: a_job_submitted_by_a_job_sees_only_its_own_variables,
    Cgroups: a_killed_jobs_output_ends_with_the_cause_and_its_numbers,
    Nothing: a_name_cannot_forge_a_row_drive_a_terminal_or_be_a_formula,
    Nothing: a_job_that_can_never_start_draws_a_warning_and_no_forecast,
    Nothing: nextflows_newer_poll_is_answered,
    Nothing: ondemands_field_of_excluded_nodes_is_answered,
    Nothing: an_outage_does_not_look_like_a_job_that_is_gone,
}

const USER: u32 = 61001;

fn a_missing_output_folder_is_made_as_the_user_or_named_by_why() {
    let cluster = Cluster::start();
    let submit = |options: &str| {
        cluster
            .run_as(USER, &format!("umask 027; sbatch --parsable -W {options} --wrap 'echo ran'"))
            .out
    };
    let job = submit("-o logs/%j/out -e errors/%j");
    assert_eq!(cluster.read(format!("logs/{job}/out")), "ran");
    let folder = fs::metadata(cluster.path("errors")).unwrap();
    assert_eq!((folder.uid(), folder.mode() & 0o777), (USER, 0o750));

    cluster.sh("mkdir closed");
    let job = submit("-o closed/logs/%j.out");
    let why = cluster.sh(&format!("muster why {job}"));
    let cause =
        format!("{}: Permission denied", cluster.path(format!("closed/logs/{job}.out")).display());
    assert!(why.contains("is FAILED") && why.contains(&cause), "{why}");

    let job = submit("-D unmounted");
    assert_eq!(cluster.account(&job, "State"), "FAILED");
    assert!(!cluster.path("unmounted").exists());
    let steps = "srun -o a/all echo one; srun -o b/%t echo two; cat a/all b/0";
    assert_eq!(cluster.sh(steps), "one\ntwo");
}

fn a_job_that_can_never_start_draws_a_warning_and_no_forecast() {
    let cluster = Cluster::start();
    cluster.sh("scontrol update PartitionName=main MaxTime=10");
    let said = cluster.sh("sbatch -t 20 --wrap true 2>&1");
    let warning = "sbatch: warning: the job can never start as it stands (PartitionTimeLimit)\n";
    assert!(said.starts_with(warning), "{said}");
    for options in ["-t 20", "-t 20 --begin=now+1hour"] {
        let job = cluster.sh(&format!("sbatch --parsable {options} --wrap true 2>&1"));
        assert!(job.parse::<u64>().is_ok(), "{job}");
        let why = cluster.sh(&format!("muster why {job}"));
        assert!(
            why.contains("can never start") && why.contains("No start can be forecast"),
            "{why}"
        );
    }
}

fn a_person_gets_hints_and_a_script_gets_only_slurms_words() {
    let cluster = Cluster::with_settings(
        "AccountingStorageEnforce=associations\nGresTypes=gpu\nNodeName=g1 Features=epyc Gres=gpu:a100:2\nPartitionName=gpu Nodes=g1",
    );
    cluster.sh("sacctmgr -i add account physics; sacctmgr -i add user root account=physics; sacctmgr -i add account phisics2");
    let cases = [
        (
            "true\n#SBATCH --gres=gpu:1",
            0,
            "job: line 3: this #SBATCH follows the first command, so it is ignored",
        ),
        ("#SBATCH -o out.${SLURM_JOB_ID}", 0, "use %j for the job's id"),
        ("#SBATCH --mem-per-cpu=1.5G", 255, "write --mem-per-cpu=1536M"),
        ("#SBATCH -p mian", 1, "there is no partition 'mian'; did you mean main?"),
        ("#SBATCH -A phisics", 1, "root is in no account 'phisics'; did you mean physics?"),
        ("#SBATCH -C epic", 1, "there is no feature 'epic'; did you mean epyc?"),
        (
            "#SBATCH -p gpu --gres=gpu:a1000:1",
            1,
            "there is no GPU type 'a1000'; did you mean a100?",
        ),
        (
            "#SBATCH -c 2000",
            1,
            "it needs 2000 CPUs on a node, and the most in the partition main is 1024 CPUs",
        ),
    ];
    for (lines, status, hint) in cases {
        fs::write(cluster.path("job"), format!("#!/bin/sh\n{lines}\n")).unwrap();
        let person = cluster.run("script -qec 'sbatch -QH job' /dev/null");
        let script = cluster.run("sbatch -QH job");
        assert_eq!((person.code, script.code), (status, status), "{person:?}");
        let seen = person.out.replace('\r', "");
        let (slurms, hints) = seen.split_once("sbatch: hint: ").expect(&seen);
        assert!(hints.contains(hint), "{seen}");
        assert_eq!(slurms.trim_end(), script.err);
    }
    let shown = cluster.sh("squeue -h -S i -O tres-per-node:4,stdout:");
    assert!(shown.starts_with("N/A") && shown.ends_with("/out.${SLURM_JOB_ID}"), "{shown}");
}

fn a_job_submitted_by_a_job_sees_only_its_own_variables() {
    let cluster = Cluster::start();
    let inner = "#!/bin/sh\nenv | grep ^SLURM_ | grep -v 'JOB_*ID=\\|PID=\\|_TIME=' | sort\nsrun printenv MINE\n";
    fs::write(cluster.path("inner.sh"), inner).unwrap();
    let submit =
        |output| format!("MINE=yes sbatch -QW -w n2 -o {output} --mem-per-cpu=100 inner.sh");
    cluster.sh(&submit("alone"));
    assert!(
        cluster.read("alone").ends_with("\nyes")
            && cluster.read("alone").contains("SLURM_MEM_PER_CPU=100")
    );
    for (outer, launcher) in
        [("--mem=1G -c4", ""), ("-a 3 -n1 --mem=1G --export=PATH", "srun -l env ")]
    {
        cluster.sh(&format!(
            "rm -f nested; sbatch -QW {outer} --wrap '{launcher}{}'",
            submit("nested")
        ));
        assert_eq!(cluster.read("nested"), cluster.read("alone"), "{outer}");
    }
}

fn a_killed_jobs_output_ends_with_the_cause_and_its_numbers() {
    let cluster = Cluster::with_settings(
        "SlurmdTimeout=3\nPreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=top Nodes=ALL PriorityTier=9",
    );
    let ends_with = |job: &str, state: &str, words: String| {
        wait_for(true, || cluster.account(job, "State").starts_with(state));
        let last = cluster.sh(&format!("tail -n1 slurm-{job}.out"));
        assert!(last.contains(&words), "{last}");
    };
    let job = cluster.submit("--mem=30M --wrap 'head -c 200M /dev/zero | tail'");
    ends_with(&job, "OUT_OF_MEMORY", "ran out of memory. Its limit was 30 MiB.".into());

    let job = cluster.started("-w n1 --no-requeue", "true");
    let other = cluster.submit("-p top -w n1 --exclusive --wrap true");
    ends_with(
        &job,
        "PREEMPTED",
        format!("Job {job} was preempted by job {other} after running for 00:0"),
    );

    let job = cluster.started("-N2 --no-requeue", "true");
    cluster.kill("n2");
    ends_with(&job, "NODE_FAIL", format!("Job {job} lost its node n2 after running for 00:0"));
}

fn a_name_cannot_forge_a_row_drive_a_terminal_or_be_a_formula() {
    let cluster = Cluster::start();
    let job = cluster
        .submit(r"-W -J $'=1+1\n99|x\e[2J' --comment $'\xc2\x9b|@SUM(A1)' -A -2+3 --wrap true");
    for command in [
        "squeue -t all -o '%j %k'",
        "sacct -X -o JobName%40,Comment",
        "scontrol show job",
        "muster why 1",
        "muster log show",
        "sacct --json",
    ] {
        let shown = cluster.sh(command);
        assert!(
            shown.contains(r"=1+1\n99|x\u") && !shown.contains(['\x1b', '\u{9b}']),
            "{command}: {shown}"
        );
    }
    assert_eq!(
        cluster.account(&job, "JobName,Comment,Account"),
        r"'=1+1\n99|x\u{1b}[2J|\u{9b}|'@SUM(A1)|'-2+3"
    );
}

fn nextflows_newer_poll_is_answered() {
    let cluster = Cluster::start();
    let ended = cluster.submit("-W --wrap true");
    let held = cluster.submit("-H --wrap true");
    let listed = cluster.sh("squeue --noheader -o '%i %t' -t all --only-job-state | sort");
    assert_eq!(listed, format!("{ended} CD\n{held} PD"));
}

fn ondemands_field_of_excluded_nodes_is_answered() {
    let cluster = Cluster::start();
    cluster.submit("-H -x n1 --wrap true");
    assert_eq!(cluster.sh("squeue -O ExcNodes:"), "EXC_NODES\nn1");
}

/// batchspawner takes any other error to mean that its job has ended.
fn an_outage_does_not_look_like_a_job_that_is_gone() {
    let cluster = Cluster::start();
    cluster.kill("login");
    let ran = cluster.run("MUSTER_TIMEOUT=0 squeue -h -j 1 -o '%T %B'");
    assert!(
        ran.err.starts_with("slurm_load_jobs error: Unable to contact slurm controller"),
        "{ran:?}"
    );
}
