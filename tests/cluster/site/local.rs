//! `muster up`, `muster down` and the tour.

use crate::support::{Cluster, MUSTER};

crate::tests! {
    Nothing: the_tour_runs,
    Root: an_ordinary_user_can_run_a_cluster,
    Nothing: up_passes_on_the_exit_code_and_leaves_living_daemons_alone,
    Nothing: down_ends_running_jobs_and_keeps_the_rest,
    Nothing: a_bad_configuration_changes_nothing,
    Nothing: a_folder_of_other_files_is_not_taken_over,
}

const TOUR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/tour.sh");

fn the_tour_runs() {
    let told = Cluster::unstarted().sh(&format!("'{MUSTER}' up --run '{TOUR}'"));
    assert_eq!(
        (told.matches(" COMPLETED ").count(), told.matches(" FAILED ").count()),
        (3, 1),
        "{told}"
    );
    assert!(told.contains("unreachable") && told.ends_with("muster down"), "{told}");
}

fn an_ordinary_user_can_run_a_cluster() {
    let cluster = Cluster::unstarted();
    cluster.sh(&format!("cp '{MUSTER}' muster"));
    let ran = cluster.run_as(
        61003,
        "set -e; export MUSTER_DIR=\"$PWD/it's mine\"; trap './muster down' EXIT
         ./muster up; ./muster up; . \"$MUSTER_DIR/env\"; sbatch -Q -W -o out --wrap 'id -u'; cat out",
    );
    assert_eq!(
        (ran.code, &*ran.out, ran.err.matches("muster: note:").count()),
        (0, "61003", 1),
        "{ran:?}"
    );
}

fn up_passes_on_the_exit_code_and_leaves_living_daemons_alone() {
    let cluster = Cluster::start();
    let pids = || cluster.sh("cd \"$MUSTER_DIR/pid\"; grep . *");
    let before = pids();
    assert_eq!(
        before.lines().map(|line| line.split(':').next().unwrap()).collect::<Vec<_>>(),
        ["ctl1", "ctl2", "ctl3", "login", "n1", "n2"]
    );
    let ran = cluster.run(&format!("echo 'sinfo -h -o %N; exit 9' >script; PATH=/usr/bin:/bin SLURM_CONF= '{MUSTER}' up --run script"));
    assert_eq!((ran.code, &*ran.out, pids()), (9, "n[1-2]", before));
}

fn down_ends_running_jobs_and_keeps_the_rest() {
    let cluster = Cluster::start();
    let running = cluster.submit("--wrap 'exec flock held sh -c \"touch locked; sleep 600\"'");
    let held = cluster.submit("-H --wrap true");
    cluster.sh("until [ -e locked ]; do sleep 0.05; done; muster down; flock --nonblock held true");
    assert_eq!(cluster.sh("ls \"$MUSTER_DIR/pid\"; muster down"), "");
    cluster.up();
    cluster.wait_state(&running, &format!("CANCELLED by {}", nix::unistd::geteuid().as_raw()));
    assert_eq!(cluster.account(&held, "State"), "PENDING");
}

fn a_bad_configuration_changes_nothing() {
    let cluster = Cluster::unstarted();
    let ran = cluster.run(&format!("printf 'ClusterName=x\\nNodeName=n[1-999999999999]\\n' >bad.conf; '{MUSTER}' up --conf bad.conf"));
    assert!(ran.code == 1 && ran.err.contains("bad.conf:2"), "{ran:?}");
    assert!(!cluster.local.root().exists());

    let cluster = Cluster::start();
    let job = cluster.started("-w n2", "true");
    let ran =
        cluster.run("sed 's/n\\[1-2]/n1/' slurm.conf >fewer.conf; muster up --conf fewer.conf");
    assert!(
        ran.code == 1
            && ran.err.contains(&format!("node n2 cannot go or shrink while it runs job {job}")),
        "{ran:?}"
    );
    assert_eq!(cluster.sh("sinfo -h -o %N"), "n[1-2]");
}

fn a_folder_of_other_files_is_not_taken_over() {
    let cluster = Cluster::unstarted();
    let ran = cluster.run(&format!("mkdir home; echo mine >home/env; '{MUSTER}' up --dir home"));
    assert!(ran.code == 1 && ran.err.contains("is not a cluster"), "{ran:?}");
    assert_eq!(cluster.sh("ls home; cat home/env"), "env\nmine");
}
