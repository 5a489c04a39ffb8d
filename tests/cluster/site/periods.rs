//! Statements, closed periods, and the marks on imported jobs.

use serde_json::Value;

use crate::support::{Cluster, free_address};

crate::tests! {
    Nothing: a_statement_agrees_with_sreport_and_is_checked_against_the_log,
    Nothing: a_closed_period_stands_and_a_restore_from_before_it_is_a_fork,
    Root: private_data_leaves_a_user_their_own_lines,
}

const JANUARY: &str = "--start 2020-01-01T00:00:00Z --end 2020-02-01T00:00:00Z";
/// 2020-01-15, in seconds.
const MIDDLE: u64 = 1_579_046_400;
const BACKUP: &str =
    "muster backup --data $MUSTER_DIR/ctl2 --credentials $MUSTER_DIR/etc/hosts/ctl2";

/// `physics` is below `science`, and has used 303 CPU seconds in January.
fn with_history(settings: &str) -> Cluster {
    let cluster = Cluster::with_settings(settings);
    cluster.sh("sacctmgr -Qi <<END
        add account science
        add account physics parent=science
        add user daemon,nobody account=physics\nEND");
    import(&cluster, 101, "daemon", 100);
    import(&cluster, 102, "nobody", 1);
    cluster
}

/// The row's Submit is long after its Start, which must not hide it from its period.
fn import(cluster: &Cluster, id: u32, user: &str, seconds: u64) -> String {
    let heading = "JobID|User|Account|State|Submit|Start|End|AllocTRES|NodeList";
    let (submit, end) = (MIDDLE + 9_000_000, MIDDLE + seconds);
    let row = format!("{id}|{user}|physics|COMPLETED|{submit}|{MIDDLE}|{end}|cpu=3,billing=6|n1");
    cluster.sh(&format!("printf '%s\\n' '{heading}' '{row}' >jobs; muster import jobs"))
}

fn json(cluster: &Cluster, options: &str) -> Value {
    serde_json::from_str(&cluster.sh(&format!("muster statement --json {options}"))).unwrap()
}

#[track_caller]
fn assert_fails(cluster: &Cluster, script: &str, cause: &str) {
    let ran = cluster.run(script);
    assert!(ran.code == 1 && ran.err.contains(cause), "{script}: {ran:?}");
}

fn a_statement_agrees_with_sreport_and_is_checked_against_the_log() {
    let cluster = with_history("");
    let total = json(&cluster, &format!("-A science {JANUARY}"))["total"].clone();
    assert_eq!((&total["cpu_seconds"], &total["cost"]), (&303.into(), &"606".into()));
    cluster.sh("sbatch -W -c2 --wrap 'sleep 1'; sacctmgr -Qi modify user daemon set NewName=bin");
    assert_eq!(
        cluster.sh("muster statement -A root --csv | grep ^usage | cut -d, -f2,3,9 | sort"),
        cluster.sh("sreport -nP -t s cluster user start=2019-01-01 end=now+1day \
                    format=Accounts,Login,Used | tr '|' , | sort")
    );
    assert_fails(&cluster, "muster statement -A typo", "there is no account typo");

    cluster.sh(&format!(
        "for f in text csv json; do
        TZ=EST5 muster statement -A science {JANUARY} --format $f >$f; done; {BACKUP} copy"
    ));
    import(&cluster, 500, "nobody", 1000);
    for file in ["text", "csv", "json"] {
        cluster.sh(&format!(
            "muster statement --check {file}
            sed 's/$/\\r/' {file} >saved; muster statement --check saved --from copy"
        ));
        let edited = format!("sed 's/\\b303\\b/304/' {file} >bad; muster statement --check bad");
        assert_fails(&cluster, &edited, "where the log gives");
    }
    let later = "sed 's/\"time_ms\":1/\"time_ms\":3/' json >bad; muster statement --check bad";
    assert_fails(&cluster, later, "was not the log's last entry");

    assert!(cluster.sh("sacct -XnP -j 101 -o Flags").ends_with(",Imported"));
    for (command, mark) in [
        ("scontrol show job", "Imported=Yes"),
        ("seff", "Imported: "),
        ("muster why", "was imported"),
        ("sacct --json -j", "\"imported\""),
        ("scontrol --json show job", "\"imported\""),
    ] {
        let is_marked = |job| cluster.sh(&format!("{command} {job}")).contains(mark);
        assert_eq!([101, 103].map(is_marked), [true, false], "{command}");
    }
}

fn a_closed_period_stands_and_a_restore_from_before_it_is_a_fork() {
    let cluster = with_history("");
    cluster.sh(&format!("{BACKUP} before"));
    assert_fails(&cluster, &format!("muster period close {JANUARY} </dev/null"), "give --yes");
    assert_fails(&cluster, "muster period close --end tomorrow --yes", "it has not ended");
    cluster.sh(&format!("muster period close {JANUARY} --yes"));
    assert_fails(&cluster, &format!("muster period close {JANUARY} --yes"), "closed already");
    assert_eq!(cluster.sh("muster period list --json").lines().count(), 1);
    let statement = format!("muster statement -A science {JANUARY}");
    let closed = cluster.sh(&format!("{statement} | tee kept"));
    assert_eq!(cluster.sh("muster statement -A science --end 2020-02-01T00:00:00Z"), closed);

    assert!(import(&cluster, 103, "nobody", 1000).contains("has a correction for 1 job"));
    cluster.sh(&format!(
        "sacctmgr -Qi modify account physics set RawUsage=0
        sacctmgr -Qi modify account physics set parent=root; {BACKUP} after"
    ));
    assert_eq!(cluster.sh(&statement), closed);
    assert_eq!(cluster.sh(&format!("{statement} --from after")), closed);
    let corrections = |account| {
        cluster.sh(&format!("muster statement -A {account} --csv | sed 1d | cut -d, -f1,3,5,9"))
    };
    assert_eq!(corrections("physics"), "import,nobody,103,3000\ntotal,,,3000");
    assert_eq!(corrections("science"), "move,daemon,,-300\nmove,nobody,,-3\ntotal,,,-303");
    let report = cluster.run("sreport cluster user start=2020-01-10 end=2020-01-20");
    assert!(report.err.contains("covers a closed period"), "{report:?}");
    assert!(cluster.sh("muster statement --check kept --from after").ends_with("is closed."));
    assert_fails(&cluster, "muster statement --check kept --from before", "the log ends at");

    cluster
        .sh("muster down; rm -r $MUSTER_DIR/ctl? slurm.conf; echo MusterSocket=new.sock >new.conf");
    cluster
        .sh(&format!("muster restore before --state new --name new --address {}", free_address()));
    let _daemons = ["controller", "agent --no-jobs --socket new.sock"]
        .map(|daemon| cluster.daemon(&format!("muster {daemon} --state new")));
    assert!(cluster.sh("SLURM_CONF=new.conf muster log verify").contains("restored or rebuilt"));
    assert_fails(&cluster, "SLURM_CONF=new.conf muster statement --check kept", "has forked");
    assert_fails(
        &cluster,
        "SLURM_CONF=new.conf muster log verify --head after/head.json",
        "has forked",
    );
}

fn private_data_leaves_a_user_their_own_lines() {
    const NOBODY: u32 = 65534;
    let cluster = with_history("PrivateData=usage,jobs");
    cluster.sh(&format!("muster period close {JANUARY} --yes"));
    import(&cluster, 103, "daemon", 1000);
    let seen = |options: &str| {
        let script =
            format!("muster statement -A science {options} --csv | sed 1d | cut -d, -f1,3,5,9");
        cluster.run_as(NOBODY, &script)
    };
    assert_eq!(seen("-S 2019-01-01").out, "usage,nobody,,3\ntotal,nobody,,3");
    assert!(seen("--user daemon").err.contains("permission denied"));
    let closing = cluster.run_as(NOBODY, "muster period close --end 2021-01-01 --yes");
    assert!(closing.code == 1 && closing.err.contains("permission denied"), "{closing:?}");

    cluster.sh("sacctmgr -Qi add coordinator account=science names=nobody");
    assert_eq!(seen("").out, "import,daemon,103,3000\ntotal,,,3000");
    cluster.sh("sacctmgr -Qi delete coordinator account=science names=nobody");
    std::fs::write(
        cluster.path("slurm.conf"),
        cluster.read("slurm.conf").replace("usage,jobs", "jobs"),
    )
    .unwrap();
    cluster.sh("muster config apply slurm.conf");
    assert_eq!(seen("").out, "import,daemon,,3000\ntotal,,,3000");
}
