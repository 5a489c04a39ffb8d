//! `sreport cluster goodput` and `muster credit`, after a node has failed under a job.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Root: a_node_failure_is_lost_time_that_an_administrator_gives_back,
}

fn numbers(line: &str) -> Vec<u64> {
    line.split('|').map(|field| field.parse().unwrap()).collect()
}

fn a_node_failure_is_lost_time_that_an_administrator_gives_back() {
    let cluster = Cluster::with_settings("PriorityDecayHalfLife=0");
    cluster.sh("sacctmgr -Qi add account lab; sacctmgr -Qi add user root account=lab");
    let job = cluster.started("-A lab -w n1 -c 2 --no-requeue", "true");
    // An elapsed time of 1 may be a few milliseconds, which leave no whole second of usage.
    wait_for(true, || cluster.account(&job, "ElapsedRaw").parse().is_ok_and(|ran: u64| ran > 1));
    cluster.sh("scontrol update nodename=n1 state=down reason=smoke");
    cluster.wait_state(&job, "NODE_FAIL");
    let lost = cluster.account(&job, "CPUTimeRAW");
    let end = cluster.sh("date -d '+1 second' +%FT%T");
    wait_for(true, || cluster.sh("date +%FT%T") >= end);

    let report = |name: &str, format: &str| {
        cluster.sh(&format!(
            "sreport -nP -t s -T cpu cluster {name} start=2020-01-01 end={end} {format}"
        ))
    };
    let classes = report("goodput", "format=used,idle,fault,preempted,drained,held,free");
    let [allocated, down, free, reported] =
        numbers(&report("utilization", "format=allocated,down,idle,reported"))[..]
    else {
        panic!("utilization has other fields")
    };
    assert_eq!(numbers(&classes), [0, 0, allocated, 0, down, 0, free]);
    assert_eq!((allocated.to_string(), allocated + down + free), (lost.clone(), reported));
    assert_eq!(report("goodput", ""), format!("test|cpu|{classes}|{reported}"));
    assert!(cluster.run("sreport cluster goodput -T mem").err.contains("not for mem"));

    cluster.sh(&format!("muster period close --yes --end {end}"));
    let closed = format!("muster statement -A lab --csv --end {end}");
    let before = cluster.sh(&closed);
    let usage = "sshare -nP -A lab -o RawUsage | head -1";
    assert_ne!(cluster.sh(usage), "0");
    assert!(cluster.run_as(61001, &format!("muster credit {job}")).err.contains("denied"));
    let said = cluster.sh(&format!("muster credit {job} --reason smoke"));
    assert!(said.starts_with(&format!("Credited attempt 0 of job {job}, ")), "{said}");
    assert!(cluster.run(&format!("muster credit {job}")).err.contains("credited already"));

    assert_eq!(cluster.sh(usage), "0");
    assert!(cluster.sh(&format!("seff {job}")).contains("Cost: 0 billing-hours\nCredited: "));
    assert!(
        cluster.sh(&format!("muster log show -k job_credited -j {job}")).ends_with("\"smoke\"")
    );
    assert_eq!(cluster.sh(&closed), before);
    let correction = "muster statement -A lab --csv | grep ^credit | cut -d, -f9";
    assert_eq!(cluster.sh(correction), format!("-{lost}"));
    assert_eq!(report("goodput", "format=fault"), lost);
}
