//! Mail addresses and the texts of refusals are in no copy of `log/`, and can be erased.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: an_address_is_used_and_shown_and_is_in_no_copy,
    Nothing: a_refusal_is_read_on_the_cluster_and_is_in_no_copy,
    Nothing: a_refused_update_that_a_filter_amended_is_in_no_copy,
    Nothing: texts_are_erased_by_age_once_no_job_needs_them,
    Root: an_address_that_an_operator_gave_is_erased_with_the_owners,
    Nothing: an_undo_brings_back_no_job_whose_address_is_erased,
}

/// Lists the words that begin with `hush` in these files of the cluster.
fn found(cluster: &Cluster, paths: &str) -> String {
    let search =
        format!("grep -rhao --exclude-dir=bin 'hush[a-z]\\{{3\\}}' {paths} | sort -u | xargs");
    cluster.run(&format!("cd $MUSTER_DIR; {search}")).out
}

fn an_address_is_used_and_shown_and_is_in_no_copy() {
    let mailer = "[ -e mended ] && echo $3 $SLURM_JOB_MAIL_TYPE >>mail";
    let cluster = Cluster::with_program("MailProg", mailer, "");
    cluster.sh("sbatch -H --mail-type=END --mail-user=hushold@lab.invalid --wrap true
        scontrol update JobId=1 MailUser=hushnew@lab.invalid");
    for command in ["scontrol show job 1", "squeue --json", "muster at end scontrol show job 1"] {
        assert!(cluster.sh(command).contains("hushnew@lab.invalid"), "{command}");
    }
    let changed = "MailUser hushold@lab.invalid -> hushnew@lab.invalid";
    assert!(cluster.sh("muster log show -k job_updated").ends_with(changed));

    // The mail waits through an erasure and a failover.
    cluster.sh("scontrol release 1; muster wait 1; scontrol requeue 1; muster wait 1");
    assert!(cluster.run("muster log erase --job 1").err.contains("kept what live jobs also have"));
    cluster.kill(&cluster.leader());
    cluster.sh("touch mended");
    cluster.up();
    wait_for("Mail queue size: 0", || cluster.sh("sdiag | grep Mail"));
    assert_eq!(cluster.sh("sort -u mail"), "hushnew@lab.invalid Ended");

    assert_eq!(found(&cluster, "*/log */derived"), "");
    wait_for("hushnew", || found(&cluster, "*/attachments"));
    let copied = cluster.sh("muster at --from $MUSTER_DIR/ctl1/log end scontrol show job 1");
    assert!(copied.contains("MailUser=(withheld:"), "{copied}");
    cluster.sh("muster log verify; muster log erase --job 1; muster log verify");
    wait_for("", || found(&cluster, "."));
    assert!(cluster.sh("scontrol show job 1").contains("MailUser=(withheld:"));
}

fn a_refusal_is_read_on_the_cluster_and_is_in_no_copy() {
    let filter = r#"case $(cat) in *refuse-me*) echo '{"refuse": "hushref"}';;
        *) echo '{"message": "hushmsg", "set": {"mail_user": "hushset"}}';; esac"#;
    let cluster = Cluster::with_program("SubmitFilter", filter, "");
    assert!(cluster.run("sbatch -J refuse-me --wrap true").err.contains("hushref"));
    assert_eq!(cluster.run("sbatch -p hushpar --wrap true").code, 1);
    assert!(cluster.run("sbatch -W --wrap true").err.contains("hushmsg"));

    let told = cluster.sh("muster log show");
    let words = ["submit filter: hushref", "hushpar", r#"changed mail_user from "" to "hushset""#];
    assert!(words.iter().all(|words| told.contains(words)), "{told}");
    wait_for(true, || {
        cluster.sh("muster log show --from $MUSTER_DIR/ctl1/log").contains("job_ended")
    });
    let copied = cluster.sh("muster log show --from $MUSTER_DIR/ctl1/log");
    assert!(copied.contains("Invalid partition name specified (details withheld)"), "{copied}");
    assert_eq!(found(&cluster, "*/log */derived"), "");

    cluster.sh("muster log erase --user $(id -u); muster log verify");
    wait_for("", || found(&cluster, "ctl*/attachments"));
    assert!(!cluster.sh("muster log show --json").contains("hush"));
}

fn a_refused_update_that_a_filter_amended_is_in_no_copy() {
    let filter = r#"cat >/dev/null; echo '{"set": {"partitions": ["none"]}}'"#;
    let cluster = Cluster::with_program("SubmitFilter", filter, "");
    assert_eq!(cluster.run("scontrol update JobId=1 Partition=hushpar").code, 1);
    assert!(cluster.sh("muster log show -k request_refused").contains("update_jobs of job 1"));
    assert_eq!(found(&cluster, "*/log */derived"), "");
}

fn texts_are_erased_by_age_once_no_job_needs_them() {
    let cluster = Cluster::with_program("MailProg", "echo $3 >>mail", "ScriptRetention=0:01");
    cluster.sh("sbatch -H --mail-type=END --mail-user=hushjob@lab.invalid --wrap true");
    assert_eq!(cluster.run("sbatch -p hushpar --wrap true").code, 1);
    wait_for("hushjob", || found(&cluster, "ctl*/attachments"));
    cluster.sh("scontrol release 1; muster wait 1");
    wait_for("", || found(&cluster, "ctl*/attachments"));
    assert_eq!(cluster.sh("cat mail"), "hushjob@lab.invalid");
}

fn an_address_that_an_operator_gave_is_erased_with_the_owners() {
    const OWNER: u32 = 65534;
    let filter = r#"case $(cat) in *hushold*) echo '{"set": {"mail_user": "hushnew"}}';; esac"#;
    let cluster = Cluster::with_program("SubmitFilter", filter, "");
    assert_eq!(cluster.run_as(OWNER, "sbatch -H --wrap true").code, 0);
    cluster.sh("scontrol update JobId=1 MailUser=hushold; scancel 1");
    wait_for("hushnew hushold", || found(&cluster, "ctl*/attachments"));
    cluster.sh(&format!("muster log erase --user {OWNER}"));
    wait_for("", || found(&cluster, "ctl*/attachments"));
}

fn an_undo_brings_back_no_job_whose_address_is_erased() {
    let cluster = Cluster::start();
    cluster.sh("for twin in 1 2; do sbatch -H --mail-type=BEGIN --wrap true; done");
    cluster.sh("scontrol update JobId=1 MailUser=ann@lab.example; scancel 1");
    let index = cluster.sh("muster log show -k job_ended | cut -d' ' -f1");
    cluster.run("muster log erase --job 1");
    let undone = cluster.run(&format!("muster undo '{index}' --yes"));
    assert!(format!("{undone:?}").contains("mail address has been erased"), "{undone:?}");
    assert!(cluster.account("1", "State").starts_with("CANCELLED"));
}
