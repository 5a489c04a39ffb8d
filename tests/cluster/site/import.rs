//! Slurm's history is brought in. `slurm-jobs.txt` is what Slurm 22.05's `sacct` printed for jobs of many kinds.
//! `slurm-odd-jobs.txt` and `slurm-balances.txt` are what Slurm 24.11 printed for the commands in
//! `muster import --help`, after jobs with fractional bills, QOS, odd names, a reset and a reused id.

use crate::support::{Cluster, source};

crate::tests! {
    Nothing: sacct_prints_what_slurms_printed_and_ids_and_fair_share_carry_on,
    Nothing: a_bad_row_or_an_id_in_use_imports_nothing,
    Nothing: the_usage_is_what_slurms_sshare_had,
    Nothing: jobs_that_share_an_id_are_each_shown,
    Nothing: past_totals_stand_when_accounts_are_deleted,
}

fn with_file(cluster: Cluster) -> Cluster {
    std::fs::copy(source("tests/cluster/slurm-jobs.txt"), cluster.path("jobs")).unwrap();
    cluster
}

fn sacct_prints_what_slurms_printed_and_ids_and_fair_share_carry_on() {
    let conf = std::fs::read_to_string(source("tests/conformance/cluster.conf")).unwrap();
    let cluster = with_file(Cluster::with_conf(&(conf + "PriorityDecayHalfLife=0")));
    let utc = |script: &str| cluster.sh(&format!("export TZ=UTC; {script}"));
    utc("sacctmgr -i add account physics; sacctmgr -i add user nobody account=physics");
    let report = utc("muster import jobs");
    assert!(
        report.contains("found 0 here already") && report.contains("Left out 1 job"),
        "{report}"
    );
    let ours = utc("sacct -aDP -S 2000-01-01 -E 2100-01-01 -o $(head -n1 jobs | tr '|' ,) | sort");
    let slurms = utc("grep -v 'RUNNING\\|PENDING' jobs | sort");
    // A job's CPU time is the sum of its steps', which Slurm has printed rounded down.
    let slurms = slurms.replace("00:00.029|00:00.011", "00:00.027|00:00.010");
    assert_eq!(Vec::from_iter(ours.lines()), Vec::from_iter(slurms.lines()));
    assert_ne!(utc("sshare -nP -A physics -o RawUsage | head -n1"), "0");

    let head = utc("muster log show | tail -n1");
    assert!(utc("muster import jobs").starts_with("Imported 0 jobs"));
    assert_eq!(utc("muster log show | tail -n1"), head);
    let last: u64 = utc("cut -d'|' -f2 jobs | sort -n | tail -n1 | cut -d. -f1").parse().unwrap();
    assert_eq!(cluster.submit("-W -d afterok:700001 --wrap true"), (last + 1).to_string());
    utc("muster log verify; muster why 700002; seff 700003");
}

fn a_bad_row_or_an_id_in_use_imports_nothing() {
    let cluster = with_file(Cluster::start());
    cluster.submit("-W --wrap true");
    for (change, cause) in [("s/FAILED/BROKEN/", "line 4: State"), ("s/700003/1/g", "line 8: ")] {
        let ran = cluster.run(&format!("sed {change} jobs >bad; muster import bad"));
        assert!(ran.code == 1 && ran.err.contains(cause), "{ran:?}");
        assert_eq!(cluster.sh("sacct -aXn -S 2000-01-01 -E 2100-01-01 | wc -l"), "1");
    }
    assert_eq!(cluster.submit("--wrap true"), "2");
}

/// Starts a cluster with the accounts and the jobs of the Slurm cluster that wrote the files.
fn with_odd_jobs() -> Cluster {
    let conf = std::fs::read_to_string(source("tests/conformance/cluster.conf")).unwrap();
    let cluster = Cluster::with_conf(&(conf + "PriorityDecayHalfLife=0"));
    for (name, file) in [("jobs", "slurm-odd-jobs.txt"), ("balances", "slurm-balances.txt")] {
        // The times are moved back, since nothing is imported from this host's future.
        let text = std::fs::read_to_string(source(&format!("tests/cluster/{file}"))).unwrap();
        std::fs::write(cluster.path(name), text.replace("179870", "174870")).unwrap();
    }
    cluster.sh("sacctmgr -Qi <<END
        add qos double UsageFactor=2
        add qos half UsageFactor=0.5 Flags=NoDecay
        add qos free UsageFactor=0
        add account science,arts,old
        add account physics,biology,chem parent=science
        add user root,nobody account=physics,biology,chem,arts,old
        add user daemon account=physics partition=gpu\nEND");
    // Slurm's usage was reset after the first job.
    let report = cluster.sh("muster import --usage-since uts1748707869 jobs");
    assert!(report.starts_with("Imported 23 jobs"), "{report}");
    cluster
}

fn the_usage_is_what_slurms_sshare_had() {
    let cluster = with_odd_jobs();
    let ours = || cluster.sh("sshare -anP -o Account,User,Partition,RawUsage | sort");
    let slurms = cluster.sh("grep '|[0-9]' balances | cut -d'|' -f1-4 | sort");
    assert_eq!(ours(), slurms);
    for file in ["balances", "jobs", "balances"] {
        cluster.sh(&format!("muster import {file}"));
        assert_eq!(ours(), slurms);
    }
    assert_eq!(
        cluster.sh("sshare -nP -A science -o GrpTRESRaw | grep -o 'mem=[0-9]*' | head -n1"),
        "mem=7175"
    );

    let shown = |line: &str| cluster.sh(&format!("sacct -nP --delimiter=, {line}"));
    assert_eq!(shown("-X -j 700007 -o WorkDir,JobName,Comment"), "/srv/work/d|r,x|y,c|d");
    assert_eq!(shown("-X -j 700008 -o WorkDir,JobName"), r"/srv/work/n\nl,end\n");
    assert_eq!(shown("-j 700012.0 -o MaxRSS,MaxRSSTask,MaxRSSNode,AveRSS"), "95292K,3,n2,64552K");
    assert_eq!(shown("-j 700011.0 -o Elapsed"), "00:00:06");
    assert_eq!(shown("-X -j 700001 -o JobName,Priority"), "later,6666");
}

fn jobs_that_share_an_id_are_each_shown() {
    let cluster = Cluster::start();
    for (name, start) in [("newer", 2_000_000), ("older", 1_000_000)] {
        let row = format!("7|0|{name}|COMPLETED|{start}|{}|cpu=1,billing=1|n1", start + 3600);
        let heading = "JobID|UID|JobName|State|Start|End|AllocTRES|NodeList";
        cluster.sh(&format!("printf '%s\\n' '{heading}' '{row}' >jobs; muster import jobs"));
    }
    let names = |options| cluster.sh(&format!("sacct -aXnP -o JobName {options} | sort"));
    assert_eq!(names("-D -j 7"), "newer\nolder");
    assert_eq!(names("-j 7"), "newer");
    assert_eq!(names("-S uts900000 -E uts1100000"), "older");
    assert_eq!(names("-S uts1900000 -E uts2100000"), "newer");
    assert!(cluster.sh("seff 7").ends_with("Cost: 1 billing-hours"));
}

fn past_totals_stand_when_accounts_are_deleted() {
    let cluster = with_odd_jobs();
    let period = "start=uts1748700000 end=uts1748710000";
    let report = || cluster.sh(&format!("sreport -nP -t s cluster account tree {period}"));
    let fair_share = || cluster.sh("sshare -nP -o RawUsage | head -n1");
    let before = (report(), fair_share());
    assert!(before.0.contains("| science|||198|"), "{before:?}");
    for change in [
        "delete user daemon",
        "delete account biology",
        "add account biology parent=arts",
        "delete account science",
    ] {
        cluster.sh(&format!("sacctmgr -Qi {change}"));
        assert_eq!((report(), fair_share()), before, "{change}");
    }
}
