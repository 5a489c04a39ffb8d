//! Finds the attachments that have outlived their retention. They are indexed by their last use, so
//! a search reads only those that have expired since the previous search.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use muster_core::decide;
use muster_core::policy::retention::AttachmentRetention;
use muster_core::state::State;
use muster_slurm::limits::NAMES_PER_ERASURE;
use muster_slurm::units::{AttachmentName, Time};

use super::attachment_entry::AttachmentIndexEntry;
use super::history::{HistoryIndex, scan_rows};
use super::key;

const PAGE_ROWS: usize = 1024;

pub(crate) struct ExpiredAttachments {
    /// At most as many attachments as one erasure takes.
    pub names: BTreeSet<AttachmentName>,
    /// The next search may begin at this time, whether or not `names` are erased.
    pub resume: Time,
}

impl HistoryIndex {
    /// Finds the oldest attachments that were last used between `since` and `cutoff`, and that no
    /// live job has.
    pub(crate) fn expired(
        &self,
        state: &State,
        retention: AttachmentRetention,
        since: Time,
        cutoff: Time,
    ) -> io::Result<ExpiredAttachments> {
        let live = LazyCell::new(|| decide::in_use(state, |_| true));
        let has_expired = |name: &AttachmentName, indexed: &AttachmentIndexEntry| {
            indexed.used <= cutoff
                && indexed.is_erasable()
                && retention.takes(indexed.parts, indexed.has_copy_of_format_1())
                && !live.contains_key(name)
        };
        let mut found = BTreeSet::new();
        let mut from = key::used(since, AttachmentName::default());
        while found.len() < NAMES_PER_ERASURE {
            let page = self.uses(&from, cutoff)?;
            let Some(&(time, name)) = page.last() else { break };
            from = [key::used(time, name), vec![0]].concat();
            for (used, name) in page {
                // An attachment that was used again also has a later row.
                let indexed =
                    Some(self.attachment_entry(name)?).filter(|indexed| indexed.used == used);
                found.extend(indexed.filter(|it| has_expired(&name, it)).map(|_| (used, name)));
            }
        }
        for (name, _) in
            self.pending_rows.attachments.iter().filter(|(_, pending)| pending.used <= cutoff)
        {
            let indexed = self.attachment_entry(*name)?;
            found.extend(has_expired(name, &indexed).then_some((indexed.used, *name)));
        }
        // Anything that is logged after this state is used no earlier than the state's time.
        let oldest = found.first().map_or(cutoff, |(used, _)| *used);
        Ok(ExpiredAttachments {
            names: found.iter().take(NAMES_PER_ERASURE).map(|(_, name)| *name).collect(),
            resume: oldest.min(state.now()),
        })
    }

    /// Returns the next page of stored uses up to `cutoff`. They are paged because nothing else can
    /// be read from a store during a scan.
    fn uses(&self, from: &[u8], cutoff: Time) -> io::Result<Vec<(Time, AttachmentName)>> {
        let mut page = Vec::new();
        scan_rows(&*self.store, from, |row: (Time, AttachmentName)| {
            if row.0 > cutoff || page.len() == PAGE_ROWS {
                return ControlFlow::Break(());
            }
            page.push(row);
            ControlFlow::Continue(())
        })?;
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use muster_core::facts::PayloadNames;
    use muster_proto::v1::event::Kind;
    use muster_proto::v1::transaction::Origin;
    use muster_proto::v1::{
        AttemptId, Batch, BatchId, Caller, Erased, Event, Founded, JobEnded, JobSpec, JobState,
        JobSubmitted, Reply, Request, Transaction, User,
    };
    use muster_raft::{Committed, Position};

    use super::*;
    use crate::replica::{HistoryStore, RedbHistoryStore, ReplicaSnapshot};

    const SCRIPT: u8 = 200;
    const INVOCATION: u8 = 201;

    /// A log whose entries are a second apart. Attachments are named by one byte.
    struct TestLog {
        snapshot: ReplicaSnapshot,
        store: Arc<dyn HistoryStore>,
        writes_rows: bool,
        _folder: tempfile::TempDir,
    }

    impl TestLog {
        fn new(format_version: u32, writes_rows: bool) -> Self {
            let _folder = tempfile::tempdir().unwrap();
            let store =
                Arc::new(RedbHistoryStore::open_checked(_folder.path(), |store| store).unwrap());
            let mut log =
                Self { snapshot: ReplicaSnapshot::default(), store, writes_rows, _folder };
            log.append(Kind::Founded(Founded { format_version, ..Founded::default() }), &[]);
            log.configure("");
            log
        }

        fn configure(&mut self, lines: &str) {
            let text = format!("ClusterName=a\nNodeName=n1\nPartitionName=p Nodes=n1\n{lines}\n");
            let config = muster_slurm::config::parse_alone("slurm.conf", &text).unwrap().config;
            self.append(Kind::Configured(Box::new(config)), &[]);
        }

        fn append(&mut self, kind: Kind, carried: &[u8]) {
            let index = self.snapshot.position().map_or(0, |last| last.index + 1);
            let request = Request {
                caller: Some(Caller { user: Some(User::default()), ..Caller::default() }),
                id: vec![index as u8; 16].into(),
                reply: Some(Reply::default()),
                ..Request::default()
            };
            let events = vec![Event { kind: Some(kind) }];
            let batch = Batch {
                id: Some(BatchId { term: 1, sequence: index }),
                after: self.snapshot.state.last_batch(),
                time_ms: index as i64 * 1000,
                transactions: vec![Transaction { origin: Some(Origin::Request(request)), events }],
            };
            let position = Position { index, term: 1, ..Position::default() };
            let attachments = carried.iter().map(|name| [*name; 32]).collect();
            let entry = Committed { position, body: None, attachments };
            self.snapshot.apply(&entry, Some(&batch)).unwrap();
            if self.writes_rows {
                self.snapshot.pending_rows.write_to(&*self.store, position, None).unwrap();
                self.snapshot.forget_rows();
            }
        }

        fn submit(&mut self, environment: u8) -> u64 {
            let carried = [SCRIPT, environment, INVOCATION];
            let [script, environment, invocation] = carried.map(|name| AttachmentName([name; 32]));
            let job = self.snapshot.state.next_job_id().0;
            let submitted = JobSubmitted {
                job,
                owner: Some(User::default()),
                spec: Some(JobSpec { hold: true, ..JobSpec::default() }),
                payload: Some(PayloadNames { script, environment, invocation }.into()),
                ..JobSubmitted::default()
            };
            self.append(Kind::JobSubmitted(Box::new(submitted)), &carried);
            job
        }

        fn end(&mut self, job: u64) {
            let attempt = Some(AttemptId { job, attempt: 0 });
            let state = JobState::Cancelled.into();
            self.append(Kind::JobEnded(JobEnded { attempt, state, ..JobEnded::default() }), &[]);
        }

        fn run(&mut self, environment: u8) {
            let job = self.submit(environment);
            self.end(job);
        }

        fn erase(&mut self, name: u8) {
            let attachments = vec![AttachmentName([name; 32]).into()];
            self.append(Kind::Erased(Erased { attachments, ..Erased::default() }), &[]);
        }

        fn search(&self, since: Time, cutoff: Time) -> (Vec<u8>, Time) {
            let view = self.snapshot.clone().view(self.store.clone());
            let Some(retention) = AttachmentRetention::of(&view.state) else {
                return (Vec::new(), since);
            };
            let found = view.history.expired(&view.state, retention, since, cutoff).unwrap();
            (found.names.iter().map(|name| name.0[0]).collect(), found.resume)
        }

        fn expired(&self) -> Vec<u8> {
            self.search(Time(0), Time::FOR_EVER).0
        }
    }

    #[test]
    fn the_configuration_chooses_the_parts_that_expire() {
        let mut log = TestLog::new(2, false);
        log.run(1);
        for (lines, expected) in [
            ("", &[1][..]),
            ("AccountingStoreFlags=job_script", &[1]),
            ("AccountingStoreFlags=job_comment", &[1, SCRIPT]),
            ("AccountingStoreFlags=job_env", &[SCRIPT]),
            ("AccountingStoreFlags=job_env,job_script", &[]),
            ("ScriptRetention=UNLIMITED", &[]),
            ("ScriptRetention=9-0", &[1, SCRIPT, INVOCATION]),
        ] {
            log.configure(lines);
            assert_eq!(log.expired(), expected, "{lines}");
        }
    }

    #[test]
    fn what_was_stored_at_format_1_stays_until_it_is_erased_on_request() {
        for writes_rows in [false, true] {
            let mut log = TestLog::new(1, writes_rows);
            log.run(1);
            log.run(2);
            let waiting = log.submit(3);
            assert_eq!(log.expired(), [0; 0]);
            log.append(Kind::FormatRaised(2), &[]);
            log.end(waiting);
            log.run(2);
            log.run(4);
            assert_eq!(log.expired(), [4]);
            log.erase(2);
            log.run(2);
            assert_eq!(log.expired(), [2, 4]);
        }
    }

    #[test]
    fn a_search_that_resumes_finds_what_a_live_or_recent_job_held_back() {
        for writes_rows in [false, true] {
            let mut log = TestLog::new(2, writes_rows);
            log.run(1);
            log.run(2);
            let sharing = log.submit(1);
            let cutoff = log.snapshot.state.now();
            log.run(3);
            let (found, resume) = log.search(Time(0), cutoff);
            assert_eq!((&found[..], log.search(resume, cutoff).0), (&[2][..], vec![2]));
            log.erase(2);
            let (found, resume) = log.search(resume, cutoff);
            assert_eq!((found, resume), (Vec::new(), cutoff));
            log.end(sharing);
            assert_eq!(log.search(resume, cutoff).0, [0; 0]);
            assert_eq!(log.search(resume, Time::FOR_EVER).0, [1, 3]);
        }
    }
}
