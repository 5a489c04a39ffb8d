//! Mail, as a `MailProg` of the test's own receives it.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: mail_reads_as_slurms_and_a_name_adds_no_header,
    Nothing: a_failover_loses_no_mail_and_a_failure_is_tried_again,
    Nothing: without_a_mailer_nothing_is_queued,
}

/// Starts a cluster whose mail program runs `first`, and then records its arguments and three variables.
fn with_mailer(first: &str) -> Cluster {
    let note = r#"echo "$#|$1|$2|$3|$SLURM_JOB_ID $SLURM_JOB_MAIL_TYPE $SLURM_JOB_STATE" >>mail"#;
    Cluster::with_program("MailProg", &format!("{first}\n{note}"), "MailDomain=lab.invalid")
}

#[track_caller]
fn await_mail(cluster: &Cluster, expected: &[&str]) {
    let received = || cluster.run("sed -E 's/time [0-9:]{8}/time T/' mail | sort").out;
    wait_for(expected.join("\n"), received);
    wait_for("Mail queue size: 0", || cluster.sh("sdiag | grep Mail"));
    assert_eq!(received(), expected.join("\n"));
    cluster.sh("rm mail");
}

fn mail_reads_as_slurms_and_a_name_adds_no_header() {
    let cluster = with_mailer("");
    cluster.submit("--mail-type=ALL --mail-user=ann -J $'x\\nBcc: y' --wrap 'exit 3'");
    await_mail(
        &cluster,
        &[
            "3|-s|Slurm Job_id=1 Name=x?Bcc: y Began, Queued time T|ann@lab.invalid|1 Began RUNNING",
            "3|-s|Slurm Job_id=1 Name=x?Bcc: y Failed, Run time T, FAILED, ExitCode 3|ann@lab.invalid|1 Failed FAILED",
        ],
    );
    cluster.submit(
        "--mail-type=ALL --mail-user=a@b.invalid -a 0-2 --wrap 'exit $SLURM_ARRAY_TASK_ID'",
    );
    await_mail(
        &cluster,
        &[
            "3|-s|Slurm Array Summary Job_id=2_* (2) Name=wrap Began|a@b.invalid|2 Began RUNNING",
            "3|-s|Slurm Array Summary Job_id=2_* (2) Name=wrap Failed, Mixed, ExitCode [0-2]|a@b.invalid|2 Failed Mixed",
        ],
    );
    for address in ["-x", "a b", "a\nb"] {
        let ran = cluster.run(&format!("sbatch --mail-user='{address}' --wrap true"));
        assert!(ran.code == 1 && ran.err.contains("Invalid mail address"), "{ran:?}");
    }
}

fn a_failover_loses_no_mail_and_a_failure_is_tried_again() {
    let cluster = with_mailer("if [ ! -e mended ]; then echo >>tries; exit 1; fi");
    cluster.submit("--mail-type=END --mail-user=ann --wrap true");
    wait_for(true, || cluster.sh("cat tries 2>&- | wc -l || true").parse::<u32>().unwrap() >= 2);
    cluster.kill(&cluster.leader());
    cluster.sh("touch mended");
    await_mail(
        &cluster,
        &[
            "3|-s|Slurm Job_id=1 Name=wrap Ended, Run time T, COMPLETED, ExitCode 0|ann@lab.invalid|1 Ended COMPLETED",
        ],
    );
}

fn without_a_mailer_nothing_is_queued() {
    let cluster = Cluster::start();
    cluster.submit("--wait --mail-type=ALL --wrap true");
    assert_eq!(cluster.sh("sdiag | grep Mail"), "Mail queue size: 0");
    assert!(!cluster.output(&cluster.leader()).contains("mail"));
}
