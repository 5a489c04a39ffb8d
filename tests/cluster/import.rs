//! Slurm's history is brought in. `slurm-jobs.txt` is what Slurm 22.05's `sacct` printed for jobs of many kinds.

use crate::support::{Cluster, source};

crate::tests! {
    Nothing: sacct_prints_what_slurms_printed_and_ids_and_fair_share_carry_on,
    Nothing: a_bad_row_or_an_id_in_use_imports_nothing,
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
