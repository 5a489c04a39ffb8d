//! Damage and loss are reported with their file and offset, and never taken for the end of the log.

use std::path::Path;

use proptest::prelude::*;

use super::super::frame::Frame;
use super::super::segment::{HEADER_BYTES, Segment};
use super::{Driver, Model, Step, steps};
use crate::tests::{cases, member};
use crate::{Access, Disk, LogReader, MemoryDisk, Position, Store, StoreError};

/// A finished store of several segments.
fn filled() -> Driver {
    let mut driver = Driver::new(1);
    for _ in 0..12 {
        driver
            .run(&[Step::Append { padding: 100 }, Step::Commit(1), Step::Write { full: false }])
            .unwrap();
    }
    driver.finish();
    driver
}

fn open_error(disk: &MemoryDisk) -> StoreError {
    Store::open(disk.clone()).err().expect("the store should not open")
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn a_flipped_bit_is_reported_and_loses_nothing_in_silence(seed: u64, steps in steps()) {
        let mut driver = Driver::new(seed);
        driver.run(&steps).unwrap();
        driver.finish();
        let (path, flipped) = driver.disk.flip_bit("").unwrap();
        match Store::open(driver.disk.clone()).and_then(|store| Ok((Model::of(&store)?, store))) {
            Err(StoreError::Damaged { file, offset, .. }) => {
                prop_assert!(file == Path::new(&path) && offset <= flipped + 40, "{file:?} at {offset}");
            }
            Err(error) => prop_assert!(false, "{error}"),
            // Only the closing frame can pass for torn, and the attachments of discarded entries
            // are never read.
            Ok((found, store)) => {
                prop_assert!(store.torn_tail().is_some() || path.ends_with(".pack"));
                prop_assert_eq!((found.vote, found.entries), (driver.latest.vote, driver.latest.entries));
            }
        }
    }

    #[test]
    fn a_garbled_frame_with_good_checksums_is_refused_or_harmless(
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut driver = Driver::new(1);
        driver.run(&[Step::Vote, Step::Append { padding: 9 }, Step::Append { padding: 0 }, Step::Commit(1)]).unwrap();
        let mut batch = driver.store.state.next_batch().unwrap();
        driver.store.appender.write(&mut batch.frame).unwrap();
        let place = driver.store.appender.sync().unwrap();
        let mut bytes = batch.frame.encode();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        Segment::open(&driver.disk, "log", 1, Access::Write).unwrap().write_frame(place.offset, &bytes).unwrap();
        match Store::open(driver.disk.clone()) {
            Ok(store) => prop_assert!(store.state.head.is_none_or(|head| driver.latest.entries.iter().any(|it| it.0 == head))),
            Err(error) => prop_assert!(error.needs_repair(), "{error}"),
        }
    }

    #[test]
    fn any_bytes_decode_to_a_frame_or_an_error(bytes in prop::collection::vec(0..40u8, 0..40)) {
        if let Ok(frame) = Frame::decode(bytes.into(), 1) {
            prop_assert_eq!(Frame::decode(frame.encode().into(), 1).unwrap().encode(), frame.encode());
        }
    }
}

#[test]
fn the_loss_of_any_file_or_folder_is_reported() {
    let files = filled().disk.files();
    assert!(files.len() > 7);
    for lost in files.iter().map(String::as_str).chain(["log", "attachments"]) {
        let disk = filled().disk;
        disk.lose(lost);
        let error = open_error(&disk);
        assert!(
            matches!(&error, StoreError::Missing { file } if file.starts_with(lost)),
            "{lost}: {error}"
        );
        assert!(matches!(Store::create(disk, member(2), None), Err(StoreError::Exists { .. })));
    }
}

#[test]
fn a_shortened_pack_or_earlier_segment_is_damage() {
    for (path, size) in [
        ("log/0000000002.log", HEADER_BYTES),
        ("log/0000000002.log", 99),
        ("attachments/0000000001.pack", 9),
    ] {
        let disk = filled().disk;
        disk.open(path, Access::Write).unwrap().truncate(size).unwrap();
        assert!(
            matches!(open_error(&disk), StoreError::Damaged { file, .. } if file == Path::new(path)),
            "{path}"
        );
    }
}

#[test]
fn a_torn_tail_is_reported_and_cut_once() {
    let driver = filled();
    let path = driver.disk.files().pop().unwrap();
    let file = driver.disk.open(&path, Access::Write).unwrap();
    // A copy of real frames, such as a user's record could hold, is no sign of a later frame.
    let size = file.size().unwrap();
    let mut copy = vec![0; (file.size().unwrap() - HEADER_BYTES) as usize];
    file.read(HEADER_BYTES, &mut copy).unwrap();
    file.write(size, &copy).unwrap();

    let mut reader = LogReader::new(driver.disk.clone()).unwrap();
    assert_eq!(reader.by_ref().map(Result::unwrap).count(), 12);
    let store = Store::open(driver.disk.clone()).unwrap();
    let torn = crate::TornTail { file: path.into(), offset: size, bytes: copy.len() as u64 };
    assert_eq!((store.torn_tail(), reader.torn_tail()), (Some(&torn), Some(&torn)));
    assert_eq!(Model::of(&store).unwrap(), driver.latest);
    assert_eq!(Store::open(driver.disk.clone()).unwrap().torn_tail(), None);
}

#[test]
fn a_rewritten_entry_breaks_the_chain() {
    let mut driver = filled();
    driver.store.state.head =
        driver.store.state.head.map(|head| Position { hash: [0; 32], ..head });
    driver.step(&Step::Append { padding: 1 }).unwrap();
    driver.write(false).unwrap();
    assert!(open_error(&driver.disk).to_string().ends_with("the hash chain is broken"));
    let read: Vec<_> = LogReader::new(driver.disk).unwrap().collect();
    assert!(matches!(read[..], [.., Ok(_), Err(StoreError::Damaged { .. })]));
}
