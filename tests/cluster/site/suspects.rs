//! A node that fails its jobs, as the command, a copy of the log and the dashboard show it.

use serde_json::Value;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Programs(&["curl"]): a_bad_node_is_listed_drained_and_forgiven,
}

fn a_bad_node_is_listed_drained_and_forgiven() {
    let cluster = Cluster::start();
    assert!(cluster.sh("muster suspects").starts_with("No suspects, from 0 jobs that ended since"));
    let jobs = "for node in n1 n2; do
        sbatch --parsable -a 1-8 -w $node -D / -o /dev/null --wrap 'test $SLURMD_NODENAME != n2'; done";
    for uid in [61001, 61002] {
        assert_eq!(cluster.run_as(uid, jobs).code, 0);
    }
    wait_for("", || cluster.sh("squeue -h"));
    let listed = cluster.sh("muster suspects");
    let row = Vec::from_iter(listed.lines().last().unwrap().split_whitespace());
    assert_eq!(row[..5], ["n2", "16", "16", "0.0", "2"], "{listed}");
    let json: Value = serde_json::from_str(&cluster.sh("muster suspects --json")).unwrap();
    assert_eq!((&json["node"], &json["failures"]), (&"n2".into(), &16.into()));
    wait_for(json["examples"].clone(), || {
        cluster.sh("rm -rf copy; cp -r \"$MUSTER_DIR/$(muster leader)/log\" copy");
        let of_copy = cluster.sh("muster suspects --from copy --json");
        serde_json::from_str::<Value>(&of_copy).unwrap_or_default()["examples"].clone()
    });
    assert!(cluster.sh("muster suspects --since now+60").starts_with("No suspects"));

    let _web = cluster.daemon("muster web >address");
    wait_for(true, || cluster.read("address").ends_with('/'));
    let page = cluster.sh("curl -sg --noproxy '*' \"$(cat address)suspects\"");
    for cell in row[..6].iter().chain([&json["examples"][0]["job"].as_str().unwrap()]) {
        assert!(page.contains(&format!(">{cell}<")), "{cell}: {page}");
    }

    let running = cluster.started("-w n1", "true");
    let touched = cluster.sh("muster suspects --touched n1 --since now-1hour");
    assert!(touched.ends_with("17 attempts ran there, of which 16 completed."), "{touched}");
    assert!(touched.lines().nth(17).unwrap().starts_with(&format!("{running} ")), "{touched}");
    assert!(cluster.run("muster suspects --touched n9").err.contains("there is no node n9"));

    cluster.sh(
        "echo SuspectDrainLimit=1 SuspectInterval=1 >>slurm.conf; muster config apply slurm.conf",
    );
    wait_for("n2 Suspect: 16 of 16 jobs failed, 0.0 expected", || {
        cluster.sh("sinfo -hR -o '%N %E'")
    });
    cluster.sh("scontrol update NodeName=n2 State=RESUME; muster log verify --policy");
    assert_eq!(cluster.sh("muster suspects --json"), "");
    let before = "muster log show --kind suspects_changed | cut -d' ' -f1";
    assert!(cluster.sh(&format!("muster at \"$({before})\" suspects")).contains("drained"));
}
