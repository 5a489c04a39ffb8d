//! The simulator's tests: fixed seeds, directed scenarios, and the table of planted bugs.

mod auditing;
mod billing;
mod controllers;
mod fairness;
mod jobs;
mod sharing;
mod stage;
mod survival;
mod undo;

use muster_chaos::planted::{self, BUGS};
use muster_chaos::sim::{self, FAULTS};

#[test]
fn a_few_hundred_seeds_pass_and_every_fault_fires() {
    let campaign = sim::campaign(0..200, 1, |_| {});
    assert!(campaign.failures.is_empty(), "{campaign}");
    let effects = [
        "torn writes",
        "requeues",
        "steps",
        "starts from a checkpoint",
        "unkillable jobs",
        "array tasks",
        "backfilled jobs",
        "suspended jobs",
        "freezes",
        "thaws",
        "revived jobs",
        "jobs that outlived a node",
        "expedited jobs",
        "undos",
        "undone cancellations",
        "missed deadlines",
        "preempted jobs",
        "mails",
        "nodes switched off",
        "nodes that never came",
        "erased attachments",
        "past answers checked",
        "corrections for imports",
        "corrections for late endings",
        "corrections for suspensions",
        "corrections for moves",
        "corrections for renames",
        "nodes' calls refused",
        "nodes' calls taken",
        "later components",
        "requeued components",
        "contiguous jobs",
        "jobs with heterogeneous steps",
        "jobs with idle threads",
        "jobs with idle GPUs",
        "GPU errors",
        "jobs with paired GPUs",
        "jobs with shards",
        "jobs with --core-spec",
        "jobs with --segment",
        "jobs with --switches",
    ];
    let effects = effects.map(|effect| format!("seen: {effect}"));
    for name in FAULTS.iter().map(|fault| fault.name()).chain(effects.iter().map(String::as_str)) {
        assert!(campaign.counts.get(name) > Some(&0), "no {name}\n{campaign}");
    }
}

#[test]
fn one_seed_gives_one_run_byte_for_byte() {
    for seed in 0..6 {
        let elsewhere = std::thread::spawn(move || sim::run(seed));
        let report = sim::run(seed);
        assert!(report == elsewhere.join().unwrap(), "seed {seed} gave two different runs");
        assert!(report.counts["jobs"] >= 100 && report.counts["faults"] >= 5, "{report}");
    }
    assert_ne!(sim::run(0).disks, sim::run(1).disks);
}

#[test]
fn a_failure_gives_its_seed_and_what_led_to_it() {
    let report = sim::run_scenario(7, async |sim| {
        sim.inject(sim::Fault::Crash, 0, stage::seconds(1)).await;
        tokio::spawn(async { panic!("in a task") }).await.unwrap_or_default()
    });
    let said = sim::SeedCampaign { failures: vec![report], ..<_>::default() }.to_string();
    for words in ["fault Crash of c0", "seed 7 breaks KeepsRunning", "in a task"] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn every_planted_bug_still_applies() {
    for bug in BUGS {
        bug.plant(&std::fs::read_to_string(planted::source().join(bug.file)).unwrap()).unwrap();
    }
}
