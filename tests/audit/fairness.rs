//! Tests `muster log overrides` and `muster log verify --policy` from end to end. The core's tests cover
//! each kind of override and of exception.

use muster_core::facts::FORMAT_VERSION;
use serde_json::{Value, json};

use crate::support::Cluster;
use crate::{offline, sample};

crate::tests! {
    Nothing: every_stored_log_followed_its_policy,
    Nothing: an_override_is_told_from_a_favour,
}

fn every_stored_log_followed_its_policy() {
    for format in 1..=FORMAT_VERSION {
        let run = |words: &str| offline(&sample(format), &format!("muster log {words} --from log"));
        let verified = run("verify --policy");
        assert_eq!((verified.code, &*verified.err), (0, ""));
        assert!(verified.out.ends_with("The policy was followed."), "{verified:?}");
        assert!(run("overrides").out.contains(" reservation "));
        assert_eq!(run("overrides --until 2001-01-01").out, "There were no overrides.");
        assert!(run("verify --policy --job 987654").err.ends_with("there is no job 987654"));
        assert!(run("verify --job 1").err.contains("--policy"));
        assert!(run("overrides -S 2002-01-01 -E 2001-01-01").err.ends_with("is after --until"));
    }
}

fn an_override_is_told_from_a_favour() {
    let cluster = Cluster::start();
    let running = cluster.started("-w n1 --exclusive", "true");
    let [first, raised] = [(); 2].map(|()| cluster.submit("-w n1 --exclusive --wrap true"));
    cluster.sh(&format!("scontrol update JobId={raised} Priority=4000000000; scancel {running}"));
    cluster.sh(&format!("muster wait {first} {raised}"));

    let found: Value = serde_json::from_str(&cluster.sh("muster log overrides --json")).unwrap();
    let moved = |side: &str| {
        let job = &found[side]["jobs"][0];
        json!([job["id"], job["place_before"], job["place_after"]])
    };
    assert_eq!([moved("gained"), moved("waited")], [json!([raised, 2, 1]), json!([first, 1, 2])]);
    assert_eq!(found["started_next"][0]["id"], raised);
    let said = cluster.sh(&format!("muster log verify --policy --job {first}"));
    let cause = format!("because of #{} by ", found["event"]["index"]);
    assert!(said.contains(&cause) && said.ends_with("The policy was followed."), "{said}");

    let running = cluster.started("-w n1 --exclusive", "true");
    let passed = cluster.submit("-w n1 --exclusive --wrap true");
    let favoured = cluster.submit("-w n1 --exclusive -t 5 -J 'planted favour' --wrap true");
    cluster.sh(&format!("scancel {running}; muster wait {passed} {favoured}"));
    let caught = cluster.run("muster log verify --policy");
    assert_eq!(caught.code, 1);
    for words in [format!("UNEXPLAINED job {favoured} of"), format!("before job {passed} of")] {
        assert!(caught.out.contains(&words), "{caught:?}");
    }
}
