//! `muster at` prints what the commands printed at the time, and `muster whatif` what another
//! configuration would have scheduled.

use std::fs;

use crate::support::{Cluster, wait_for};
use crate::{offline, sample};

crate::tests! {
    Nothing: every_command_prints_what_it_printed_then,
    Nothing: a_moment_that_has_yet_to_come_moves_on_with_the_log,
    Nothing: a_long_log_is_entered_at_a_landmark_and_a_cache_is_not_trusted,
    Nothing: the_past_cannot_be_changed_and_has_its_ends,
    Nothing: whatif_compares_another_configuration_and_reads_a_trace,
}

const COMMANDS: [&str; 7] = [
    "squeue -l",
    "sacct -D -o jobid,state,elapsed,exitcode,nodelist",
    "sinfo -N -o '%N %t %C %E'",
    "sshare -al",
    "sprio -l",
    "scontrol show job 1",
    "sacctmgr show account",
];

/// Runs the commands, and returns the moment, the command line and the output of each.
fn save(cluster: &Cluster, commands: &[&str]) -> Vec<(String, String, String)> {
    let saved = commands.iter().map(|command| {
        let ran = cluster.run(&format!("MUSTER_CITE=1 {command}"));
        let moment = ran.err.lines().next().and_then(|line| line.strip_prefix("muster: as of "));
        (
            moment.unwrap_or_else(|| panic!("{command}: {ran:?}")).to_owned(),
            (*command).to_owned(),
            ran.out,
        )
    });
    saved.collect()
}

fn recall(cluster: &Cluster, saved: &[(String, String, String)]) {
    let last = cluster.sh("muster log head | grep -o 'index.:[0-9]*' | tr -dc 0-9");
    wait_for(0, || {
        cluster.run(&format!("muster at --from $MUSTER_DIR/ctl2/log '#{last}' sinfo")).code
    });
    for (moment, command, output) in saved {
        for source in ["", "--from $MUSTER_DIR/ctl2/log"] {
            assert_eq!(
                cluster.sh(&format!("muster at {source} '{moment}' {command}")),
                *output,
                "{source} {command}"
            );
        }
    }
}

fn every_command_prints_what_it_printed_then() {
    let cluster = Cluster::with_settings(
        "PriorityType=priority/multifactor\nPriorityWeightAge=1000\nPriorityWeightFairshare=1000",
    );
    cluster.started("-w n1 -c 1024 -t 10", "exit 2");
    cluster.sh(
        "sbatch -w n1 --wrap true; sbatch -d afterok:1 --wrap true; sbatch -H -a 1-9 --wrap true",
    );
    let mut saved = save(&cluster, &COMMANDS);
    cluster.sh("touch go; muster wait 2; scancel 4_3; sacctmgr -i add account a; scontrol update NodeName=n2 State=DRAIN Reason=x");
    saved.extend(save(&cluster, &COMMANDS));
    cluster.sh("scontrol requeue 1; ! muster wait 1; scancel 3 4");
    saved.extend(save(&cluster, &COMMANDS));
    recall(&cluster, &saved);
    // This is a moment as it would be cited under a leader whose clock was ahead.
    let ahead = cluster.sh("MUSTER_CITE=1 muster at '#5@4000000000000' sinfo 2>&1");
    assert!(ahead.contains("as of #5@4000000000000"), "{ahead}");
    let why = cluster.sh(&format!("muster at '{}' why 2", saved[0].0));
    assert!(
        why.contains("is PENDING")
            && why.contains("In its way: job 1.")
            && !why.contains("job_started"),
        "{why}"
    );
}

fn a_moment_that_has_yet_to_come_moves_on_with_the_log() {
    let cluster = Cluster::start();
    for moment in ["end", "2100-01-01"] {
        for _ in 0..2 {
            let job = cluster.submit("-H --wrap true");
            assert_eq!(cluster.sh(&format!("muster at {moment} squeue -ho %i -j {job}")), job);
        }
    }
}

fn a_long_log_is_entered_at_a_landmark_and_a_cache_is_not_trusted() {
    let cluster = Cluster::start();
    let mut saved = Vec::new();
    for _ in 0..3 {
        // Each update logs the whole of every job.
        cluster.sh("c=$(printf %01000d 0); for n in $(seq 20); do sbatch -H --comment $c --wrap true; done");
        cluster.sh("for n in $(seq 20); do scontrol update JobName=wrap Nice=$n; done; scancel $(squeue -ho %i | head -3)");
        saved.extend(save(&cluster, &["squeue -o '%i %y'", "sacct -X"]));
    }
    recall(&cluster, &saved);
    assert_ne!(cluster.sh("ls .cache/muster/*/landmarks"), "");
    cluster.sh("truncate -s 100 .cache/muster/*/landmarks/*");
    recall(&cluster, &saved);

    // An earlier copy of the same files has none of the later jobs that the cache has seen.
    cluster.sh("cp -r $MUSTER_DIR/ctl2/log early; truncate -s 30000 early/*1.log");
    let early = "muster at --from early end sacct -X";
    assert_eq!(cluster.sh(early), cluster.sh(&format!("XDG_CACHE_HOME=$PWD/fresh {early}")));
}

fn the_past_cannot_be_changed_and_has_its_ends() {
    let folder = tempfile::tempdir().unwrap();
    let at = |rest: &str| {
        offline(folder.path(), &format!("muster at --from {:?} {rest}", sample(1).join("log")))
    };
    assert_eq!(at("'#8' squeue -h -o %i,%t").out, "1,R\n2,R");
    assert!(at("'#9' scontrol hold 1").err.contains("needs the cluster of the present"));
    assert!(at("'#9' scancel 1").err.contains("scancel cannot be run in the past"));
    assert!(at("'#9999' squeue").err.contains("The log does not reach that moment: it ends at #"));
    assert!(at("2001-01-01 squeue").err.ends_with("the cluster had not been founded"));
    let late = at("2099-01-01 squeue -h -o %i");
    assert!(late.out == "101" && late.err.contains("the log goes no further than"), "{late:?}");
}

fn whatif_compares_another_configuration_and_reads_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let squeezed =
        |line: &str| offline(folder.path(), &format!("muster whatif {line} 2>&1 | tr -s ' '")).out;
    let log = format!("--from {:?}", sample(1).join("log"));
    assert!(squeezed(&log).ends_with("8 of 8 jobs would have started where and when they did."));
    write(
        "one.conf",
        "DefMemPerCPU=1\nNodeName=n[1-2] CPUs=4 RealMemory=1000\nPartitionName=main Nodes=ALL Default=YES\n",
    );
    let said = squeezed(&format!("{log} --conf one.conf"));
    assert!(
        said.contains("Jobs started 8 7")
            && said.contains("1 submission would have been refused: Invalid partition"),
        "{said}"
    );

    // On four processors the second job waited for the first. On eight it need not.
    let trace = "\u{feff}; MaxProcs: 4\r\n\r\n1 0 0 600 4 -1 -1 4 900 -1 1 1 1 -1 -1 -1 -1 -1\r\n\
                 2 0 600 600 4 12.5 -1 4 900 -1 1 2 2 -1 -1 -1 -1 -1\r\n3 5 -1 -1 -1 -1 -1 4 900 -1 5 2 2 -1 -1 -1 -1 -1";
    write("trace.swf", trace);
    let said = squeezed("--swf trace.swf --conf one.conf");
    for line in [
        "left out 1 job",
        "Mean wait 00:05:00 00:00:00",
        "CPUs busy 100.0% 50.0%",
        "Account group2: share 50.0% 50.0%",
        "1 of 2 jobs",
    ] {
        assert!(said.contains(line), "{said}");
    }
    write("trace.swf", &trace.replace('\n', ""));
    assert_eq!(squeezed("--swf trace.swf --conf one.conf"), said);
    write("trace.swf", "1 0 0 600\n");
    assert_eq!(
        squeezed("--swf trace.swf --conf one.conf"),
        "muster: error: trace.swf: line 1: it has 4 fields, and not 18"
    );
}
