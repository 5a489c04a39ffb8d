//! Sees what replicas apply, what clients are told and what nodes run, as each happens, and holds
//! them against one another.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_proto::v1::event::Kind;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    AttemptId, Batch, JobEnded, JobState, Launch, Outcome, Payload, Reply, Share, reply,
};
use muster_raft::{Committed, Position};

use super::log::Audit;
use super::{Verdict, require};

#[derive(Default)]
pub struct Witness {
    /// Of every entry that any replica has applied.
    pub audit: Audit,
    pub(super) positions: Vec<Position>,
    /// By log index.
    pub(super) digests: BTreeMap<u64, [u8; 32]>,
    /// By job name, which is unique.
    pub(super) payloads: BTreeMap<String, Payload>,
    refused_submissions: BTreeSet<Bytes>,
    runs: BTreeMap<(u64, u32), Run>,
    /// The nodes that have been out of reach for long enough to be taken for lost.
    absent: BTreeSet<String>,
}

/// An attempt as its node knows it.
struct Run {
    share: Share,
    has_processes: bool,
    outcome: Option<Outcome>,
    /// Whether the node's spool was lost with it. A report of it may have left before that.
    is_erased: bool,
}

impl Witness {
    /// A replica applies an entry. Gives its batch, if it is the first to and the batch stands.
    pub fn applied(&mut self, entry: &Committed) -> Verdict<Option<Batch>> {
        let Position { index, term, .. } = entry.position;
        if let Some(first) = self.positions.get(index as usize) {
            let what = format_args!("entry {index} was committed in term {}", first.term);
            require!(OneHistory, *first == entry.position, "{what}, and another in term {term}");
            return Ok(None);
        }
        require!(OneHistory, index == self.entries(), "entry {index} is applied out of turn");
        self.positions.push(entry.position);
        let batch = self.audit.follow(entry)?;
        for transaction in batch.iter().flat_map(|batch| &batch.transactions) {
            for event in transaction.events.iter().flat_map(|event| &event.kind) {
                self.logged(event, transaction.origin.as_ref())?;
            }
        }
        Ok(batch)
    }

    /// How many entries are committed.
    pub fn entries(&self) -> u64 {
        self.positions.len() as u64
    }

    pub fn digested(&mut self, index: u64, digest: [u8; 32]) -> Verdict {
        let first = *self.digests.entry(index).or_insert(digest);
        require!(SameDigest, first == digest, "two states differ at entry {index}");
        Ok(())
    }

    /// A client is about to submit a job.
    pub fn submitting(&mut self, name: String, payload: Payload) {
        self.payloads.insert(name, payload);
    }

    /// A client has its reply.
    pub fn told(&mut self, uid: u32, request: &Bytes, submits: bool, reply: &Reply) -> Verdict {
        let logged = self.audit.requests.get(&(uid, request.clone()));
        let logged = logged.and_then(|request| request.reply.as_ref());
        let is_refusal = matches!(reply.result, Some(reply::Result::Refused(_)));
        if is_refusal && submits {
            self.refused_submissions.insert(request.clone());
        }
        let agrees = logged.map_or(is_refusal && submits, |logged| logged == reply);
        // A late copy of another command may be taken after the first was refused.
        let agrees = agrees || is_refusal && !submits;
        require!(ExactlyOnce, agrees, "a client is told {reply:?}, and the log has {logged:?}");
        Ok(())
    }

    /// A node with this much memory starts an attempt.
    pub fn started(&mut self, node: &str, memory_mib: u64, launch: &Launch) -> Verdict {
        let AttemptId { job, attempt } = launch.attempt.unwrap_or_default();
        let starts = format!("{node} starts {job}.{attempt}");
        require!(StartsOnce, !self.runs.contains_key(&(job, attempt)), "{starts} again");
        let story = self.audit.jobs.get(&job);
        let logged = story.and_then(|story| story.attempts.get(attempt as usize));
        let is_given = logged.is_some_and(|logged| {
            logged.allocation == launch.allocation
                && logged.nodes().next() == Some(node)
                && logged.outcome().is_none_or(|outcome| outcome.kind() == Ending::Lost)
        });
        require!(CommitFirst, is_given, "{starts}, of which the log has {logged:?}");
        let submitted = story.and_then(|story| self.payloads.get(story.name()));
        require!(CommitFirst, submitted == launch.payload.as_ref(), "{starts} with another script");

        let share = launch.allocation.clone().unwrap_or_default().shares.swap_remove(0);
        let mut memory = share.memory_mib;
        for ((other, _), run) in self.runs.iter().filter(|(_, run)| run.occupies(node)) {
            let overlap = |ours: &[u32], theirs: &[u32]| ours.iter().any(|it| theirs.contains(it));
            let clash =
                overlap(&share.cpus, &run.share.cpus) || overlap(&share.gpus, &run.share.gpus);
            require!(Resources, !clash, "{starts} on what job {other} still uses");
            memory += run.share.memory_mib;
        }
        require!(Resources, memory <= memory_mib, "{starts}, and then uses {memory} MiB");
        self.runs.insert(
            (job, attempt),
            Run { share, has_processes: true, outcome: None, is_erased: false },
        );
        Ok(())
    }

    /// An attempt's processes are gone, and its node has recorded this.
    pub fn ended(&mut self, id: AttemptId, outcome: Option<Outcome>) {
        if let Some(run) = self.runs.get_mut(&(id.job, id.attempt)) {
            (run.has_processes, run.outcome) = (false, outcome);
        }
    }

    /// An attempt's node has lost its spool.
    pub fn erased(&mut self, id: AttemptId) {
        self.runs.entry((id.job, id.attempt)).and_modify(|run| run.is_erased = true);
    }

    pub fn has_started(&self, job: u64, attempt: u32) -> bool {
        self.runs.contains_key(&(job, attempt))
    }

    /// From now on the leader may be forgiven for taking this node for lost.
    pub fn excuse(&mut self, node: &str) {
        self.absent.insert(node.to_owned());
    }

    fn logged(&self, event: &Kind, origin: Option<&Origin>) -> Verdict {
        match (event, origin) {
            (Kind::NodeChanged(changed), None) => {
                let node = &changed.node;
                require!(HealthyNodes, self.absent.contains(node), "{node} is marked down");
            }
            (Kind::JobSubmitted(submitted), Some(Origin::Request(request))) => {
                let was_refused = self.refused_submissions.contains(&request.id);
                require!(ExactlyOnce, !was_refused, "job {} had been refused", submitted.job);
            }
            (Kind::JobEnded(ended), _) => self.check_end(ended, origin)?,
            _ => {}
        }
        Ok(())
    }

    fn check_end(&self, ended: &JobEnded, origin: Option<&Origin>) -> Verdict {
        let AttemptId { job, attempt } = ended.attempt.unwrap_or_default();
        let run = self.runs.get(&(job, attempt));
        let real = run.and_then(|run| run.outcome.as_ref());
        let logged = ended.outcome.as_ref();
        let is_true = match (logged.map(Outcome::kind), origin) {
            (None | Some(Ending::NotStarted), _) => run.is_none(),
            (Some(Ending::Lost), Some(Origin::Node(_))) => {
                let has_none = real.is_none_or(|real| real.kind() == Ending::Lost);
                run.is_none_or(|run| !run.has_processes && (has_none || run.is_erased))
            }
            // Its node was set down, by an administrator or for a silence that is judged above.
            (Some(Ending::Lost), _) => true,
            _ => logged == real,
        };
        require!(TrueExit, is_true, "{job}.{attempt} ended with {real:?}, not {logged:?}");
        if let Some(ran) = logged.filter(|it| it.kind() == Ending::Ran && ended.stop.is_none()) {
            let due = match (ran.timed_out, ran.out_of_memory, ran.exit_code + ran.signal) {
                (true, ..) => JobState::Timeout,
                (_, true, _) => JobState::OutOfMemory,
                (.., 0) => JobState::Completed,
                _ => JobState::Failed,
            };
            let state = ended.state();
            require!(TrueExit, state == due, "{job}.{attempt} is {state:?} after {ran:?}");
        }
        Ok(())
    }
}

impl Run {
    fn occupies(&self, node: &str) -> bool {
        self.has_processes && self.share.node == node
    }
}
