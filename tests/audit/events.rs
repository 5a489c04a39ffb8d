//! Tests the stream of events: its filters, who may see what, and that it survives a failover.

use std::fs::File;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_cluster_and_a_copy_pick_the_same_events,
    Nothing: following_and_waiting_outlast_failovers,
    Nothing: a_name_forges_no_line_and_drives_no_terminal,
    Nothing: heads_are_handed_to_the_sites_program,
    Root: users_see_their_own_and_an_auditor_sees_all_and_changes_nothing,
    Root: a_flood_of_refusals_does_not_fill_the_log,
}

const OWNER: u32 = 61001;
const NOBODY: u32 = 65534;

fn a_cluster_and_a_copy_pick_the_same_events() {
    let cluster = Cluster::start();
    cluster.sh("sbatch -W -w n1 --wrap true; sbatch -W -w n2 -a 1-2 --wrap 'srun true'");
    cluster
        .sh("scontrol update NodeName=n1 State=DRAIN Reason=x; sbatch -H --wrap true; scancel 4");
    let copied =
        |options: &str| cluster.sh(&format!("muster log show --from $MUSTER_DIR/ctl1 {options}"));
    wait_for(cluster.sh("muster log show --json"), || copied("--json"));
    let kinds = |options: &str| {
        let shown = cluster.sh(&format!("muster log show {options}"));
        assert_eq!(shown, copied(options));
        Vec::from_iter(shown.lines().map(|line| line.split_whitespace().nth(3).unwrap().to_owned()))
            .join(" ")
    };
    assert_eq!(kinds("--job 1"), "job_submitted job_started job_ended");
    assert_eq!(kinds("--job 2 --kind job_ended,tasks-split"), "tasks_split job_ended job_ended");
    assert_eq!(kinds("--node n1"), "node_registered job_started job_ended node_changed");
    assert_eq!(kinds("--user 4242"), "");
    let drained = cluster.sh("muster log show -k node_changed");
    let [index, time] = [0, 1].map(|column| drained.split_whitespace().nth(column).unwrap());
    assert_eq!(kinds(&format!("--since {time}")), "node_changed job_submitted job_ended");
    assert_eq!(kinds(&format!("--from-index '{index}' --until {time}")), "node_changed");
    assert!(
        cluster
            .run("muster log show -k ended")
            .err
            .contains("no kind of event is ended; they are founded, ")
    );
}

fn following_and_waiting_outlast_failovers() {
    let cluster = Cluster::start();
    let job = cluster.started("", "exit 7");
    let output = File::create(cluster.path("followed")).unwrap();
    let mut follower =
        cluster.shell("exec muster log show --follow --json").stdout(output).spawn().unwrap();
    wait_for(true, || cluster.read("followed").contains("job_started"));
    let mut waiter = cluster.shell(&format!("muster wait {job} 2>waited")).spawn().unwrap();
    for victim in [None, None, Some("login")] {
        cluster.sh("for n in 1 2 3; do sbatch -H --wrap true; done");
        cluster.kill(&victim.map_or_else(|| cluster.leader(), String::from));
        cluster.up();
    }
    cluster.sh("touch go");
    assert_eq!(
        (waiter.wait().unwrap().code(), cluster.read("waited")),
        (Some(7), format!("muster: job {job} is FAILED"))
    );
    wait_for(cluster.sh("muster log show --json"), || cluster.read("followed"));
    follower.kill().unwrap();
    follower.wait().unwrap();

    let array = cluster.submit("-a 1-3 --wrap 'until [ $SLURM_ARRAY_TASK_ID = 2 -o -e more ]; do sleep 0.05; done; test $SLURM_ARRAY_TASK_ID != 3'");
    cluster.sh(&format!("muster wait {array}_2; touch more"));
    assert_eq!(
        cluster.run(&format!("muster wait {array}")).err,
        format!("muster: job {array}_3 is FAILED")
    );
    assert_eq!(
        cluster.run("muster wait 999").err,
        "muster: error: job 999: Invalid job id specified"
    );
}

fn a_name_forges_no_line_and_drives_no_terminal() {
    let cluster = Cluster::start();
    cluster.sh(r"sbatch -H -J $'a\n#9 b\e[2J\xc2\x9b' --wrap true; scontrol update NodeName=n1 State=DRAIN Reason=$'\e[2J'");
    for (command, lines) in
        [("log show -j 1", 1), ("log show -j 1 --json", 1), ("why 1", 5), ("why n1", 5)]
    {
        let shown = cluster.sh(&format!("muster {command}"));
        assert!(shown.lines().count() == lines && !shown.contains(['\x1b', '\u{9b}']), "{shown}");
    }
}

fn heads_are_handed_to_the_sites_program() {
    let cluster = Cluster::with_program("HeadProgram", "cat >>heads", "HeadInterval=1");
    let count = || cluster.read("heads").lines().count();
    wait_for(true, || count() >= 2);
    cluster.kill(&cluster.leader());
    let before = count();
    wait_for(true, || count() > before + 1);
    cluster.up();
    assert!(
        cluster
            .sh("cp heads kept; muster log verify --head kept")
            .contains(" held, so nothing up to #")
    );
}

fn users_see_their_own_and_an_auditor_sees_all_and_changes_nothing() {
    let cluster = Cluster::with_settings("PrivateData=jobs");
    let job = cluster.run_as(OWNER, "sbatch --parsable -H --wrap true").out;
    cluster.run_as(OWNER, "sbatch -p absent --wrap true");
    let before = cluster.sh("muster log head | grep -o 'index.:[0-9]*' | tr -dc 0-9");
    cluster.sh(&format!("scontrol write batch_script {job} -; sbatch -H --wrap true"));
    let seen = |uid, from: &str| {
        let ran = cluster.run_as(
            uid,
            &format!("muster log show {from} -k job_submitted,request_refused,payload_read"),
        );
        Vec::from_iter(
            ran.out.lines().map(|line| line.split_whitespace().nth(3).unwrap().to_owned()),
        )
        .join(" ")
    };
    assert_eq!(seen(OWNER, ""), "job_submitted request_refused payload_read");
    assert_eq!(seen(NOBODY, ""), "");
    assert_eq!(cluster.run_as(NOBODY, &format!("muster at '#{before}' squeue -h")).out, "");
    assert!(cluster.run_as(NOBODY, &format!("muster why {job}")).err.contains("Invalid job id"));

    cluster.sh("sacctmgr -i add user nobody account=root adminlevel=auditor");
    assert_eq!(seen(NOBODY, ""), "job_submitted request_refused payload_read job_submitted");
    assert_eq!(cluster.run_as(NOBODY, &format!("muster at '#{before}' squeue -ho %i")).out, job);
    assert_eq!(cluster.run_as(NOBODY, "muster log verify").code, 0);
    let denied = [
        (NOBODY, "sbatch --wrap true"),
        (NOBODY, "scancel 1"),
        (NOBODY, "scontrol write batch_script 1 -"),
        (NOBODY, "muster log erase --user root"),
        (OWNER, "muster log erase --job 1"),
        (OWNER, "muster log verify"),
        (OWNER, "muster whatif"),
    ];
    for (uid, command) in denied {
        assert!(cluster.run_as(uid, command).err.contains("permission denied"), "{command}");
    }
    wait_for("8", || cluster.sh("muster log show -k request_refused | wc -l"));
}

fn a_flood_of_refusals_does_not_fill_the_log() {
    let cluster = Cluster::start();
    cluster.run_as(OWNER, "for n in $(seq 60); do sbatch -p absent --wrap true; done");
    let logged = cluster.sh("muster log show -k request_refused");
    // The flood may straddle the turn of a minute.
    assert!((20..=41).contains(&logged.lines().count()), "{logged}");
    assert!(
        logged.contains("61001@login") && logged.contains("submit is refused: Invalid partition"),
        "{logged}"
    );
}
