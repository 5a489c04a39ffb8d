//! Keeps checkpoints and landmarks as files in a folder.

use std::path::PathBuf;
use std::{fs, io};

use super::CheckpointSlot;

const LANDMARKS: &str = "landmarks";

pub struct CheckpointFiles(pub PathBuf);

impl CheckpointFiles {
    fn path(&self, slot: CheckpointSlot) -> PathBuf {
        match slot {
            CheckpointSlot::Newer => self.0.join("checkpoint"),
            CheckpointSlot::Older => self.0.join("checkpoint.old"),
            CheckpointSlot::Landmark(index) => self.0.join(LANDMARKS).join(index.to_string()),
        }
    }

    pub fn push(&self, bytes: &[u8]) -> io::Result<()> {
        unless_missing(fs::rename(
            self.path(CheckpointSlot::Newer),
            self.path(CheckpointSlot::Older),
        ))?;
        fs::write(self.path(CheckpointSlot::Newer), bytes)
    }

    pub fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(self.0.join(LANDMARKS))?;
        fs::write(self.path(CheckpointSlot::Landmark(index)), bytes)
    }

    pub fn drop_landmarks(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(self.0.join(LANDMARKS)))
    }

    pub fn read(&self, slot: CheckpointSlot) -> io::Result<Vec<u8>> {
        fs::read(self.path(slot))
    }
}

pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
