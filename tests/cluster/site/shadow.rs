//! `muster shadow` follows a Slurm whose commands replay recorded output.
//!
//! `slurm-shadow.txt` has what Slurm 24.11 printed for each command of five looks, while it ran arrays,
//! steps, failures, cancellations, requeues, a preemption, a suspension and held jobs. slurmctld was down
//! for the third look. A line that begins with `==` gives the look, the command and its exit status, and
//! a tab stands for the delimiter. A command that a look lacks is answered as in the first. Look 6 has
//! Slurm's own answers to the tests' questions at the end, and look 7 its queue at the second look.

use std::fs;

use crate::support::{Cluster, CommandOutput, source, wait_for};

crate::tests! {
    Programs(&["curl"]): a_shadow_ends_with_slurms_rows_and_its_log_serves_the_past,
    Nothing: a_stop_of_days_is_made_up_for_and_a_lagging_sacct_is_waited_for,
    Nothing: a_shadow_keeps_to_its_own_folder_and_cluster,
}

/// Prints what the command printed in the look `$LOOK`, with the delimiter that is asked for now.
const STAND_IN: &str = r#"#!/bin/bash
[[ $* =~ \<[0-9]+\> ]]; delimiter=$BASH_REMATCH
[[ $* =~ show\ [a-z]+|--jobs ]]; key=${0##*/}${BASH_REMATCH:+ $BASH_REMATCH}
head=$(grep "^== $LOOK $key [0-9]" recorded || grep "^== 1 $key [0-9]" recorded) || exit 9
sed -n "/^$head\$/,/^== /{/^== /!{s/\t/$delimiter/g;p}}" recorded
exit "${head##* }"
"#;
const FIELDS: &str = "JobID,JobIDRaw,JobName,User,Account,Partition,QOS,State,ExitCode,Submit,Start,End,\
    Elapsed,Suspended,Timelimit,NodeList,AllocTRES,MaxRSS";

fn with_recording() -> Cluster {
    let cluster = Cluster::unstarted();
    fs::copy(source("tests/cluster/slurm-shadow.txt"), cluster.path("recorded")).unwrap();
    fs::write(cluster.path("stand-in"), STAND_IN).unwrap();
    let muster = env!("CARGO_BIN_EXE_muster");
    cluster.sh(&format!(
        "chmod +x stand-in; mkdir -p slurm $MUSTER_DIR/output; ln -s '{muster}' muster
        for name in date sacct sacctmgr scontrol squeue; do ln -s ../stand-in slurm/$name; done"
    ));
    cluster
}

fn recorded(cluster: &Cluster, look: u32, command: &str) -> String {
    cluster.sh(&format!("LOOK={look} slurm/{command}"))
}

fn look(cluster: &Cluster, look: u32) -> CommandOutput {
    let [first, time] = [1, look].map(|look| recorded(cluster, look, "date"));
    let options = format!("--once --slurm slurm --since uts{first} --recorded-at {time}");
    cluster.run(&format!("LOOK={look} ./muster shadow {options} log"))
}

fn at(cluster: &Cluster, when: &str, command: &str) -> String {
    cluster.sh(&format!("SLURM_TIME_FORMAT=%s ./muster at --from log {when} {command}"))
}

/// The rows, sorted. Slurm rewrote the first record of the job `revived` when it was requeued.
fn comparable(rows: &str) -> Vec<&str> {
    let mut rows = Vec::from_iter(rows.lines());
    let first = rows.iter().position(|row| row.contains("|revived|")).unwrap();
    rows.drain(first..first + 2);
    rows.sort();
    rows
}

fn assert_has_slurms_rows(cluster: &Cluster) {
    let sacct = format!("sacct -aDnP --noconvert -j $(seq -s, 700001 700040) -o {FIELDS}");
    // Muster escapes a line break in a name.
    let slurms = recorded(cluster, 6, "sacct").replace("a|b\nc", r"a|b\nc");
    assert_eq!(comparable(&at(cluster, "end", &sacct)), comparable(&slurms));
    let queue = at(cluster, "end", "squeue -h -o '%i %T %u %P' | sort");
    assert_eq!(queue, recorded(cluster, 6, "squeue | sort"));
    cluster.sh("./muster log verify --from log");
}

fn a_shadow_ends_with_slurms_rows_and_its_log_serves_the_past() {
    let cluster = with_recording();
    assert!(look(&cluster, 1).out.contains("A shadow cannot know"));
    let second = look(&cluster, 2);
    assert_eq!((second.code, &*second.err), (0, ""));
    let _web = cluster.daemon("./muster web --from log >address");
    wait_for(true, || cluster.read("address").ends_with('/'));
    let queue_page = || cluster.sh("curl -sf --noproxy '*' $(cat address)");
    assert!(queue_page().contains("steps") && !queue_page().contains("latecomer"));

    let size = || cluster.sh("cat log/log/* | wc -c");
    let before = size();
    let third = look(&cluster, 3);
    assert!(third.code == 1 && third.err.contains("Unable to contact"), "{third:?}");
    assert_eq!(size(), before);
    for number in [4, 5] {
        let ran = look(&cluster, number);
        assert_eq!((ran.code, &*ran.err), (0, ""));
    }
    assert_has_slurms_rows(&cluster);
    assert!(queue_page().contains("latecomer"));
    let events = || cluster.sh("./muster log show --from log");
    let before = events();
    assert_eq!(look(&cluster, 5).code, 0);
    assert_eq!(events(), before);

    let then = format!("uts{}", recorded(&cluster, 2, "date").parse::<u64>().unwrap() - 1);
    let queue = at(&cluster, &then, "squeue -h -o '%i %T %u %P' | sort");
    assert_eq!(queue, recorded(&cluster, 7, "squeue | sort"));
    assert_eq!(at(&cluster, "end", "sinfo -hR -o '%N %E'"), "n4 bad fan");
    assert_eq!(at(&cluster, "end", "sacctmgr -nP show qos high format=Priority"), "100");
    let period = format!("start=uts{} end=now", recorded(&cluster, 1, "date"));
    let top =
        at(&cluster, "end", &format!("sreport -nP -t s user top {period} format=Login | sort -u"));
    assert_eq!(top, "daemon\nnobody");

    cluster.sh("./muster config export --from log conf");
    let trial = cluster.sh("./muster whatif --from log --conf conf/slurm.conf");
    // Two jobs start only in the trial: `postponed`, after the log's end, and a task that Slurm had not
    // started when it was found cancelled.
    let started = Vec::from_iter(trial.lines().nth(1).unwrap().split_whitespace().skip(2));
    let [happened, would] = [0, 1].map(|column| started[column].parse::<usize>().unwrap());
    let ran =
        "sacct -aXnP -S 2000-01-01 -o JobIDRaw,Start -D | grep '|[0-9]' | cut -d'|' -f1 | sort -u";
    assert_eq!((happened, would), (at(&cluster, "end", ran).lines().count(), happened + 2));
    assert!(!trial.contains("refused"), "{trial}");
}

fn a_stop_of_days_is_made_up_for_and_a_lagging_sacct_is_waited_for() {
    let cluster = with_recording();
    assert_eq!(look(&cluster, 1).code, 0);
    cluster.sh("mv recorded whole; sed '/^== 5 sacct /,/^== 6/{/^700001[.\t]/d}' whole >recorded");
    cluster.sh("printf '== 5 sacct --jobs 0\n%s\n' \"$(grep -m1 ^JobID whole)\" >>recorded");
    let last_look = |later: u64| {
        let time = recorded(&cluster, 5, "date").parse::<u64>().unwrap() + later;
        cluster
            .run(&format!("LOOK=5 ./muster shadow --once --slurm slurm --recorded-at {time} log"))
    };
    let ran = last_look(60);
    assert!(ran.code == 1 && ran.err.contains("job 700001 has ended"), "{ran:?}");

    cluster.sh("mv whole recorded");
    let ran = last_look(3 * 86_400);
    assert_eq!((ran.code, &*ran.err), (0, ""));
    assert_has_slurms_rows(&cluster);
}

fn a_shadow_keeps_to_its_own_folder_and_cluster() {
    let cluster = with_recording();
    assert!(cluster.run("./muster shadow --once .").err.contains("holds other files"));
    assert!(cluster.run("./muster shadow --slurm none log").err.contains("squeue failed"));
    assert_eq!(look(&cluster, 1).code, 0);
    cluster.sh("sed -i '/^ClusterName/s/test/other/' recorded");
    assert!(look(&cluster, 2).err.contains("follows the cluster test"));
}
