//! Tests of whole members, and what all the crate's tests share.

mod cluster;
mod erasure;
mod faults;
mod membership;
mod real;
mod replication;

use std::io;
use std::sync::{Arc, Mutex};

use proptest::test_runner::{Config, RngSeed};

use crate::{Attachment, Committed, Member, Position, Record, StateMachine, lock};

pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn member(id: u64) -> Member {
    Member { id, name: format!("ctl{id}"), address: format!("host{id}:1") }
}

pub fn attachment(text: &str) -> Attachment {
    let bytes = format!("secret of {text}");
    Attachment { name: blake3::hash(bytes.as_bytes()).into(), bytes: bytes.into() }
}

/// A record with one attachment.
pub fn record(text: &str) -> Record {
    Record { body: text.to_owned().into(), attachments: vec![attachment(text)] }
}

/// A state machine that records every entry that it is given.
#[derive(Clone, Default)]
pub struct RecordingMachine(Arc<Mutex<Vec<Committed>>>);

impl RecordingMachine {
    pub fn entries(&self) -> Vec<Committed> {
        lock(&self.0).clone()
    }

    pub fn bodies(&self) -> Vec<String> {
        let bodies = self.entries().into_iter().filter_map(|entry| entry.body);
        bodies.map(|body| String::from_utf8_lossy(&body).into_owned()).collect()
    }
}

impl StateMachine for RecordingMachine {
    fn applied(&self) -> Option<Position> {
        lock(&self.0).last().map(|entry| entry.position)
    }

    fn apply(&mut self, entries: &[Committed]) -> io::Result<()> {
        let mut recorded = lock(&self.0);
        for entry in entries {
            assert_eq!(entry.position.index, recorded.len() as u64);
            match entry.body.as_deref() {
                Some(b"poison") => return Err(io::Error::other("cannot digest it")),
                Some(b"slow") => crate::simulation::spend(std::time::Duration::from_secs(20)),
                _ => {}
            }
            recorded.push(entry.clone());
        }
        Ok(())
    }
}
