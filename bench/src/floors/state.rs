//! Times the core alone on the workload of `scale`, with no network, disk, Raft or hashing of payloads.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use muster_core::state::State;
use muster_proto::v1::amend::Subject;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Amend, Batch, BatchId, Setting, User};
use prost::Message;

use crate::measure::{memory, timed};
use crate::offline_leader::OfflineLeader;
use crate::workload;

/// How many jobs are submitted, or end, in one batch.
const BATCH: usize = 100;
const LIVES: usize = 20_000;
const TERM: u64 = 1;

/// A leader, and one state that follows its batches.
struct CorePair {
    leader: OfflineLeader,
    follower: State,
    batches: u64,
}

impl CorePair {
    /// Returns how long the follower took to decode and apply the batch.
    fn commit(&mut self) -> Result<Duration> {
        self.batches += 1;
        let id = BatchId { term: TERM, sequence: self.batches };
        let bytes = self.leader.finish(id).encode_to_vec();
        timed(|| Ok(self.follower.apply(&Batch::decode(&bytes[..])?, TERM)?))
    }

    /// Repeats `round` until it has done `count` operations, and prints what each costs a cluster:
    /// one decision, and three times its application.
    fn measure(
        &mut self,
        name: &str,
        count: usize,
        mut round: impl FnMut(&mut OfflineLeader) -> Result<usize>,
    ) -> Result<()> {
        let mut applying = Duration::ZERO;
        let began = Instant::now();
        let mut done = 0;
        while done < count {
            done += round(&mut self.leader)?;
            applying += self.commit()?;
        }
        let applying = applying / done as u32;
        let deciding = began.elapsed() / done as u32 - applying;
        let all = deciding + 3 * applying;
        println!(
            "{name:22} {all:.0?}: {deciding:.0?} to decide, and 3 times {applying:.0?} to apply"
        );
        Ok(())
    }
}

pub fn run(nodes: u32, jobs: usize) -> Result<()> {
    let mut leader = OfflineLeader::new(&workload::conf(nodes))?;
    leader.ask(User::default(), workload::accounts(nodes, leader.state.directory().revision))?;
    let mut pair = CorePair { leader, follower: State::default(), batches: 0 };
    pair.commit()?;
    let mut rng = Rng::with_seed(1);
    let mut submit = |leader: &mut OfflineLeader, count| {
        for _ in 0..count {
            let (user, submit) = workload::job(&mut rng, nodes);
            leader.submit(user, submit)?;
        }
        Ok(count)
    };

    let before = memory("self", "RssAnon")?;
    pair.measure("a submission", jobs, |leader| submit(leader, BATCH))?;
    let each = memory("self", "RssAnon")?.saturating_sub(before) / (2 * jobs as u64);
    println!("{:22} {each} bytes, with its remembered reply", "a job in one state");

    pair.leader.schedule();
    pair.commit()?;
    pair.measure("a whole life", LIVES, |leader| {
        leader.end_down_to(leader.running().saturating_sub(BATCH));
        let started = leader.schedule();
        submit(leader, started)
    })?;
    pair.measure("an update of MaxTime", 1, |leader| {
        let settings = vec![Setting { key: "MaxTime".into(), value: "5000".into() }];
        let subject = Some(Subject::UpdatePartition("main".into()));
        leader.ask(User::default(), Action::Amend(Amend { subject, settings })).map(|()| 1)
    })?;
    let indexing = timed(|| Ok(State::from(pair.follower.facts().clone())))?;
    println!("{:22} {indexing:.1?}", "indexing a checkpoint");
    Ok(())
}
