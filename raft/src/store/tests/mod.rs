//! Tests of the store alone. A driver changes the store and a simple model, and compares the two.

mod damage;
mod suite;

use proptest::prelude::*;

use super::files::{self, NamedFile};
use super::frame::Frame;
use super::recovery::Recovery;
use super::state::EntryLocation;
use super::{Store, pack};
use crate::entry::{EntryContent, Vote};
use crate::tests::{cases, member, record};
use crate::{Access, Attachment, LogReader, MemoryDisk, Position, Record, StoreError};

#[derive(Clone, Debug)]
enum Step {
    Append {
        padding: usize,
    },
    Vote,
    /// Discards up to this many uncommitted entries.
    Cut(usize),
    Commit(usize),
    /// Writes the next frame in the queue, with the disk full at first if set.
    Write {
        full: bool,
    },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => prop_oneof![9 => 0..200usize, 1 => Just(40_000)].prop_map(|padding| Step::Append { padding }),
        1 => Just(Step::Vote),
        2 => (1..5usize).prop_map(Step::Cut),
        2 => (1..5usize).prop_map(Step::Commit),
        6 => prop::bool::weighted(0.2).prop_map(|full| Step::Write { full }),
    ];
    prop::collection::vec(step, 1..60)
}

/// All that a store has promised.
#[derive(Clone, Debug, Default, PartialEq)]
struct Model {
    vote: Option<Vote>,
    entries: Vec<(Position, Record)>,
    committed: Option<u64>,
}

impl Model {
    fn follow(&mut self, frame: &Frame) {
        self.vote = frame.vote.or(self.vote);
        self.entries.truncate(frame.cut_from.map_or(usize::MAX, |cut| cut as usize));
        self.entries
            .extend(frame.entries.iter().map(|entry| (entry.position, record_in(&entry.payload))));
        self.committed = self.committed.max(frame.committed);
    }

    /// Reads everything back, from memory and from the disk.
    fn of(store: &Store) -> Result<Self, StoreError> {
        let mut entries = Vec::new();
        while (entries.len() as u64) < store.state.outline.length {
            let found = match store.state.find(entries.len() as u64..u64::MAX) {
                EntryLocation::Memory(found) => found,
                EntryLocation::Disk(on_disk) => on_disk.read(&*store.disk)?,
            };
            for mut entry in found {
                for (&offset, name) in
                    entry.packed.offsets.iter().zip(entry.payload.names().to_vec())
                {
                    let file = NamedFile::open(
                        &*store.disk,
                        &files::pack_path(entry.packed.pack),
                        Access::Read,
                    )?;
                    entry.payload.attached.push(pack::read(&file, offset, &name)?);
                }
                entries.push((entry.position, record_in(&entry.payload)));
            }
        }
        Ok(Self { vote: store.state.vote, entries, committed: store.state.committed })
    }
}

fn record_in(payload: &EntryContent) -> Record {
    let crate::entry::PayloadKind::Record { body, names } = &payload.kind else {
        panic!("these tests store only records")
    };
    let attachments = names
        .iter()
        .zip(&payload.attached)
        .map(|(&name, bytes)| Attachment { name, bytes: bytes.clone().unwrap() });
    Record { body: body.clone(), attachments: attachments.collect() }
}

struct Driver {
    disk: MemoryDisk,
    store: Store,
    /// The model with every change made so far.
    latest: Model,
    synced: Model,
    /// The synced model plus the frame that is being written.
    attempted: Model,
    term: u64,
}

impl Driver {
    fn new(seed: u64) -> Self {
        let disk = MemoryDisk::new(seed);
        Store::create(disk.clone(), member(1), None).unwrap();
        Self::open(disk)
    }

    fn open(disk: MemoryDisk) -> Self {
        let store = Store::open(disk.clone()).unwrap();
        let model = Model::of(&store).unwrap();
        let term = store.state.head.map_or(1, |head| head.term);
        let segment_bytes = [700, 200_000][model.entries.len() % 2];
        let store = store.with_segment_bytes(segment_bytes);
        Self { disk, store, latest: model.clone(), synced: model.clone(), attempted: model, term }
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), StoreError> {
        for step in steps {
            self.step(step)?;
            while self.store.state.evict() {}
        }
        assert_eq!(Model::of(&self.store)?, self.latest);
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<(), StoreError> {
        let state = &mut self.store.state;
        let model = &mut self.latest;
        let fixed = model.committed.map_or(0, |committed| committed as usize + 1);
        match *step {
            Step::Append { padding } => {
                let text = format!("{}-{}", self.term, model.entries.len());
                let record = Record {
                    body: text.clone().into_bytes().into_iter().cycle().take(padding).collect(),
                    ..record(&text)
                };
                state.append(self.term, record.clone().into());
                model.entries.push((state.head.unwrap(), record));
            }
            Step::Vote => {
                self.term += 1;
                state.set_vote(*model.vote.insert(Vote::new(self.term, 1)));
            }
            Step::Cut(count) => {
                self.term += 1;
                model.entries.truncate(model.entries.len().saturating_sub(count).max(fixed));
                state.cut_after(model.entries.last().map(|&(position, _)| position));
            }
            Step::Commit(count) => {
                model.committed = ((fixed + count).min(model.entries.len()) as u64).checked_sub(1);
                model.committed.inspect(|&index| state.commit(index));
            }
            Step::Write { full } => _ = self.write(full)?,
        }
        Ok(())
    }

    /// Writes the next frame, and returns whether there was one.
    fn write(&mut self, full: bool) -> Result<bool, StoreError> {
        let Some(mut batch) = self.store.state.next_batch() else { return Ok(false) };
        self.attempted.follow(&batch.frame);
        self.disk.set_full(full);
        let first_try = self.store.appender.write(&mut batch.frame);
        self.disk.set_full(false);
        match first_try {
            Err(error) if error.is_disk_full() => self.store.appender.write(&mut batch.frame)?,
            result => result?,
        }
        let place = self.store.appender.sync()?;
        self.store.state.note_synced(place, &batch.frame);
        self.synced = self.attempted.clone();
        Ok(true)
    }

    /// Writes all that is left, as a member does when it stops.
    fn finish(&mut self) {
        while self.write(false).unwrap() || self.store.state.queue_closing_frame() {}
        assert_eq!(self.synced, self.latest);
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn a_crash_at_any_point_keeps_all_that_was_synced(
        seed: u64,
        lives in prop::collection::vec((steps(), 0..60u64, any::<bool>()), 1..4),
    ) {
        let mut driver = Driver::new(seed);
        for (steps, changes_left, power_cut) in lives {
            driver.disk.fail_after(Some(changes_left));
            if let Err(error) = driver.run(&steps) {
                prop_assert!(error.to_string().ends_with("the disk has failed"), "{error}");
            }
            if power_cut { driver.disk.crash() } else { driver.disk.fail_after(None) }
            let reopened = Driver::open(driver.disk.clone());
            prop_assert!(reopened.synced == driver.synced || reopened.synced == driver.attempted);
            // A member may acknowledge whatever it finds at its start, so that must survive a power
            // cut.
            driver.disk.crash();
            driver = Driver::open(driver.disk.clone());
            prop_assert_eq!(&driver.synced, &reopened.synced);
        }
    }

    #[test]
    fn manifests_give_the_state_that_the_frames_give(seed: u64, steps in steps(), damaged: bool) {
        let mut driver = Driver::new(seed);
        driver.run(&steps).unwrap();
        driver.finish();
        let Driver { disk, store, latest, .. } = driver;
        let mut whole = Recovery::new(store.disk.clone()).unwrap();
        drop(store);
        while whole.read_frame().unwrap() {
            if whole.scan.sealed {
                whole.manifest().save(&disk, whole.scan.segment.number).unwrap();
            }
        }
        if damaged {
            disk.flip_bit("manifests");
        } else {
            let mut quick = Recovery::new(whole.scan.disk.clone()).unwrap();
            while quick.skip_segment() {}
            prop_assert_eq!(quick.scan.segment.number, whole.scan.segment.number);
        }
        let store = Store::open_from_manifests(disk).unwrap();
        prop_assert_eq!(Model::of(&store).unwrap(), latest);
        let (quick, whole) = (store.state, whole.state);
        prop_assert_eq!(
            (quick.outline, quick.marks, quick.head, quick.synced, quick.recorded),
            (whole.outline, whole.marks, whole.head, whole.synced, whole.recorded)
        );
    }

    #[test]
    fn a_reader_gives_the_committed_entries_and_no_more(seed: u64, steps in steps()) {
        let mut driver = Driver::new(seed);
        driver.run(&steps).unwrap();
        driver.finish();
        driver.disk.lose("attachments");
        driver.disk.fail_after(Some(0));
        let read = LogReader::new(driver.disk.clone()).unwrap().map(Result::unwrap);
        let committed = driver.latest.entries.iter().filter(|(at, _)| Some(at.index) <= driver.latest.committed);
        prop_assert!(read.map(|entry| (entry.position, entry.body)).eq(committed.map(|(at, it)| (*at, Some(it.body.clone())))));
    }
}

#[test]
fn a_crash_while_creating_leaves_a_whole_store_or_none() {
    for (changes_left, seed) in
        (0..25).flat_map(|changes_left| (0..20).map(move |seed| (changes_left, seed)))
    {
        let disk = MemoryDisk::new(seed);
        let create = || Store::create(disk.clone(), member(1), Some(vec![member(1)]));
        disk.fail_after(Some(changes_left));
        let created = create().is_ok();
        disk.crash();
        match Store::open(disk.clone()) {
            Ok(_) => assert!(matches!(create(), Err(StoreError::Exists { .. }))),
            Err(StoreError::Empty { .. }) if !created => create().unwrap(),
            Err(error) => panic!("{changes_left} changes, seed {seed}: {error}"),
        }
        assert_eq!(Store::open(disk).unwrap().members(), [member(1)]);
    }
}

#[test]
fn founders_must_be_distinct_and_include_the_member() {
    let namesake = crate::Member { id: 2, ..member(1) };
    for founders in [vec![], vec![member(2)], vec![member(1), member(1)], vec![member(1), namesake]]
    {
        assert!(matches!(
            Store::create(MemoryDisk::new(0), member(1), Some(founders)),
            Err(StoreError::BadFounders)
        ));
    }
}
