//! The Goodput page has the figures of `sreport cluster goodput`.

use super::scene::{Scene, cases};
use crate::support::wait_for;

cases! {
    goodput_is_that_of_sreport,
}

fn goodput_is_that_of_sreport(scene @ Scene { browser, cluster, .. }: &Scene) {
    let job = cluster.started("-c 16", "true");
    wait_for(true, || cluster.account(&job, "ElapsedRaw") != "0");
    cluster.sh(&format!("scancel {job}"));
    wait_for("", || cluster.sh("squeue -h"));
    let at = cluster.sh("muster log head | grep -o '\"index\":[0-9]*' | cut -d: -f2");
    let report = "sreport -nP -t percent cluster goodput start=2020-01-01 end=now+1day";
    let figures = cluster.sh(&format!("muster at '#{at}' {report}"));
    let due = Vec::from_iter(figures.split('|').skip(2).take(7));
    assert_ne!(due[1], "0.00%");

    scene.open(&format!("goodput?at=%23{at}"));
    let rows = browser.rows("#goodput");
    assert_eq!(Vec::from_iter(rows[0].split(['(', ')']).skip(1).step_by(2)), due, "{rows:?}");
    let bars = browser.texts(".chart title");
    assert!(bars.contains(&format!("{} of cpu is allocated but idle", due[1])), "{bars:#?}");
}
