//! `PrologSlurmctld`, `EpilogSlurmctld`, `JobCompType` and `scrontab`.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_job_waits_for_the_controllers_prolog_and_srun_hears_of_a_failure,
    Nothing: the_controllers_epilog_is_told_how_a_job_ended,
    Nothing: a_completion_script_gets_slurms_variables,
    Nothing: a_completion_file_gets_slurms_lines,
    Nothing: a_crontab_is_installed_whole_or_not_at_all,
}

fn a_job_waits_for_the_controllers_prolog_and_srun_hears_of_a_failure() {
    let prolog = r#"[ "$SLURM_JOB_NAME" != bad ] || exit 1
        until [ -e go ]; do sleep 0.05; done
        scontrol update JobId=$SLURM_JOB_ID Comment=$SLURM_SCRIPT_CONTEXT-$SLURM_JOB_NODELIST"#;
    let cluster = Cluster::with_program("PrologSlurmctld", prolog, "");
    let job = cluster.submit("--wrap 'test -e go'");
    wait_for("CF", || cluster.sh("squeue -ho %t"));
    cluster.sh("touch go");
    wait_for("COMPLETED|prolog_slurmctld-n1", || cluster.account(&job, "State,Comment"));
    assert_eq!(cluster.sh("srun echo ran"), "ran");
    let failed = cluster.run("srun -J bad true");
    assert!(
        failed.code == 1 && failed.err.contains("PrologSlurmctld failed, job killed"),
        "{failed:?}"
    );
}

fn the_controllers_epilog_is_told_how_a_job_ended() {
    let epilog =
        "echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_JOB_EXIT_CODE $SLURM_JOB_EXIT_CODE2 >>told";
    let cluster = Cluster::with_program("EpilogSlurmctld", epilog, "");
    cluster.submit("-a 7 --wrap 'exit 3'");
    wait_for("1 7 768 3:0", || cluster.read("told"));
}

fn a_completion_script_gets_slurms_variables() {
    let script =
        r#"echo "$JOBID|$JOBNAME|$JOBSTATE|$EXITCODE|$NODES|$PROCS|$LIMIT|$ARRAYTASKID" >>told"#;
    let cluster = Cluster::with_program("JobCompLoc", script, "JobCompType=jobcomp/script");
    cluster.submit("-J '$(a) b' -t 60 --wrap 'exit 3'");
    wait_for("1|$(a) b|FAILED|3:0|n1|1|01:00:00|4294967294", || cluster.read("told"));
}

fn a_completion_file_gets_slurms_lines() {
    let cluster = Cluster::start();
    cluster.sh("printf 'JobCompType=jobcomp/filetxt\\nJobCompLoc=%s/done\\n' \"$PWD\" >>slurm.conf; scontrol reconfigure");
    cluster.submit("--wait -t 5 -D /tmp -o /dev/null -J $'a\\nJobId=9' --wrap true");
    let masked = r"sed -E 's/Time=[0-9T:-]+/Time=T/g; s/(User|Group)Id=[^ ]+ //g; s/Account=[^ ]*/Account=/' done";
    wait_for(
        "JobId=1 Name=a?JobId=9 JobState=COMPLETED Partition=main TimeLimit=5 StartTime=T EndTime=T \
         NodeList=n1 NodeCnt=1 ProcCnt=1 WorkDir=/tmp ReservationName= Tres=cpu=1,mem=100M,node=1,billing=1 \
         Account= QOS=normal WcKey= Cluster=test SubmitTime=T EligibleTime=T DerivedExitCode=0:0 ExitCode=0:0",
        || cluster.run(masked).out,
    );
}

fn a_crontab_is_installed_whole_or_not_at_all() {
    let cluster = Cluster::with_settings("ScronParameters=enable");
    assert!(cluster.run("scrontab -l").err.starts_with("no crontab for "));
    let table = format!(
        "OUT={}\n#SCRON -J tick -o /dev/null\n@yearly echo $SLURM_JOB_ID >>$OUT\n@yearly true",
        cluster.path("ticks").display()
    );
    cluster.sh(&format!("scrontab <<'END'\n{table}\nEND"));
    let queue = || cluster.sh("squeue -h -S i -o '%i %j %r'");
    assert_eq!(queue(), "1 tick BeginTime\n2 true BeginTime");
    assert!(cluster.sh("scontrol show job 1").contains("CronJob=Yes CrontabSpec=\"0 0 1 1 *\""));

    let refused = cluster.run("printf '@yearly a\\n#SCRON -p nope\\n@yearly b' | scrontab -");
    assert!(refused.code == 1 && refused.err.contains("on lines 2-3"), "{refused:?}");
    assert_eq!(
        (queue(), cluster.sh("scrontab -l")),
        ("1 tick BeginTime\n2 true BeginTime".into(), table)
    );

    cluster.sh("scontrol update JobId=1 StartTime=now; scancel 2");
    wait_for("1", || cluster.read("ticks"));
    wait_for("1 tick BeginTime", queue);
    assert!(cluster.sh("scrontab -l").ends_with("\n#DISABLED: @yearly true"));
    cluster.sh("EDITOR='sed -i s/tick\\x20/tock\\x20/' scrontab -e");
    assert_eq!(queue(), "4 tock BeginTime");
    cluster.sh("scrontab -r");
    assert_eq!(queue(), "");
}
