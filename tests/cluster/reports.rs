//! `sreport`, `seff` and `sdiag` against what `sacct` says.

use muster::local::CONTROLLERS;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: usage_is_the_sum_of_every_attempt_and_outlives_the_controllers,
    Nothing: a_drained_node_counts_as_down,
    Nothing: reserved_nodes_are_allocated_or_planned_down_and_count_for_their_holders,
    Nothing: free_cpus_that_an_eligible_job_waits_for_are_planned,
    Nothing: usage_is_split_by_size_wckey_and_reservation,
    Root: private_usage_shows_only_ones_own,
}

/// The period names its end, since one that starts before midnight would otherwise stop at midnight.
const RECENT: &str = "-nP -t seconds start=now-1hour end=now+1";

fn usage_is_the_sum_of_every_attempt_and_outlives_the_controllers() {
    let cluster =
        Cluster::with_settings("PartitionName=dear Nodes=ALL TRESBillingWeights=CPU=1.39");
    let job = cluster.started("-p dear -c2", "true");
    let has_run = || !["0", ""].contains(&&*cluster.account(&job, "ElapsedRaw"));
    wait_for(true, has_run);
    cluster.sh(&format!("scontrol requeue {job}"));
    wait_for(2, || starts(&cluster, &job));
    wait_for(true, has_run);
    cluster.sh("touch go");
    cluster.wait_state(&job, "COMPLETED");

    let rows = cluster.sh("sacct -XDnP -o CPUTimeRAW");
    let cpu_s: u64 = rows.lines().map(|row| row.parse::<u64>().unwrap()).sum();
    let seff = cluster.sh(&format!("seff {job}"));
    assert!(seff.contains("Billing: 2.78\n") && seff.ends_with("over 2 attempts"), "{seff}");
    let counts =
        cluster.sh("sdiag | grep -E '^Jobs (submitted|started|completed|requeued)' | tr -dc 0-9");
    assert_eq!(counts, "1211");

    let used = || cluster.sh(&format!("sreport user top {RECENT} -T cpu,billing format=used"));
    let expected = format!("{cpu_s}\n{}", (cpu_s * 139 + 50) / 100);
    assert_eq!(used(), expected);
    CONTROLLERS.iter().for_each(|controller| cluster.kill(controller));
    cluster.up();
    assert_eq!(used(), expected);
    assert_eq!(cluster.sh("sdiag | grep submitted"), "Jobs submitted: 0");
}

fn starts(cluster: &Cluster, job: &str) -> usize {
    cluster.sh(&format!("wc -l <started-{job}")).parse().unwrap()
}

fn a_drained_node_counts_as_down() {
    let cluster = Cluster::start();
    cluster.sh("scontrol update NodeName=n2 State=DRAIN Reason=test");
    let from = cluster.sh("date +%s").parse::<u64>().unwrap() + 1;
    let second = format!("start=uts{from} end=uts{}", from + 1);
    let report = format!("sreport cluster util -nP -t s {second} format=alloc,down,idle,reported");
    wait_for("0|1024|1024|2048", || cluster.sh(&report));
    cluster.sh("scontrol update NodeName=n2 State=RESUME");
    assert_eq!(cluster.sh(&report), "0|1024|1024|2048");
}

fn free_cpus_that_an_eligible_job_waits_for_are_planned() {
    let cluster = Cluster::with_settings("PartitionName=shut Nodes=ALL State=DOWN");
    let waits = cluster.submit("-p shut -c3 -a 1-2 --wrap true");
    cluster.submit("-p shut -H --wrap true");
    let dependent = cluster.submit(&format!("-p shut -d afterok:{waits} --wrap true"));
    let from = cluster.sh("date +%s").parse::<u64>().unwrap() + 1;
    let second = format!("start=uts{from} end=uts{}", from + 1);
    let report = format!("sreport cluster util -nP -t s {second} format=idle,planned,reported");
    wait_for("2042|6|2048", || cluster.sh(&report));
    cluster.sh(&format!("scancel {dependent}; scancel {waits}"));
    assert_eq!(cluster.sh(&report), "2042|6|2048");
    assert_eq!(cluster.account(&dependent, "Eligible"), "Unknown");
}

fn reserved_nodes_are_allocated_or_planned_down_and_count_for_their_holders() {
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -Qi add account art,lab");
    let reserve = "scontrol create reservation StartTime=now Duration=60";
    cluster.sh(&format!("{reserve} ReservationName=kept Nodes=n1 Accounts=art,lab"));
    cluster.sh(&format!("{reserve} ReservationName=repair Nodes=n2 Users=root Flags=MAINT"));
    cluster.sh("scontrol update NodeName=n2 State=DRAIN Reason=test");
    let from = cluster.sh("date +%s").parse::<u64>().unwrap() + 1;
    let second = format!("-nP -t s start=uts{from} end=uts{}", from + 1);
    let report = format!("sreport cluster util {second} format=alloc,down,planneddown,idle");
    wait_for("1024|0|1024|0", || cluster.sh(&report));
    cluster.sh("scontrol delete ReservationName=kept; scontrol delete ReservationName=repair");
    assert_eq!(cluster.sh(&report), "1024|0|1024|0");
    let accounts = format!("sreport cluster account {second} accounts=art,lab format=acc,used");
    assert_eq!(cluster.sh(&accounts), "art|512\nlab|512");
}

fn private_usage_shows_only_ones_own() {
    let cluster = Cluster::with_settings("PrivateData=usage");
    cluster.started("", "true");
    let report = format!("sreport user top {RECENT} format=login");
    wait_for("root", || cluster.sh(&report));
    let other = cluster.run_as(4242, &report);
    assert_eq!((other.code, &*other.out), (0, ""));
    assert!(cluster.run_as(4242, "sdiag --reset").err.contains("permission denied"));
}

fn usage_is_split_by_size_wckey_and_reservation() {
    let cluster = Cluster::start();
    cluster.sh("scontrol create reservation ReservationName=r StartTime=now Duration=9 Nodes=n1 Users=$(id -un)");
    let jobs = ["-c1 --wckey=a --reservation=r", "-c2 --wckey=b"]
        .map(|options| cluster.started(options, "true"));
    jobs.iter().for_each(|job| {
        wait_for(true, || !["0", ""].contains(&&*cluster.account(job, "ElapsedRaw")))
    });
    cluster.sh("touch go");
    jobs.iter().for_each(|job| cluster.wait_state(job, "COMPLETED"));
    let [small, large] = jobs.each_ref().map(|job| cluster.account(job, "CPUTimeRAW"));
    let report = |words: &str, columns: &str| {
        cluster.sh(&format!("sreport {words} {RECENT} | cut -d'|' -f{columns}"))
    };
    assert_eq!(report("job sizesbyaccount grouping=2,4", "3-5"), format!("{small}|{large}|0"));
    assert_eq!(
        report("job sizesbywckey grouping=2 printjobcount", "2-"),
        "a|1|0|1|50.00%\nb|0|1|1|50.00%"
    );
    assert_eq!(report("reservation utilization", "2,5,6"), format!("r|cpu|{small}"));
    assert_eq!(report("cluster userutilizationbywckey wckeys=b", "4,5"), format!("b|{large}"));
    cluster.sh(&format!(
        "sacctmgr -i modify job where jobid={} set newwckey=c comment=moved",
        jobs[1]
    ));
    assert_eq!(cluster.account(&jobs[1], "WCKey,Comment"), "c|moved");
    assert_eq!(
        report("cluster wckeyutilizationbyuser", "2,5"),
        format!("a|{small}\na|{small}\nc|{large}\nc|{large}")
    );
}
