//! Checkpoints as files in a folder.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::Slot;

const LANDMARKS: &str = "landmarks";

pub struct Slots(pub PathBuf);

impl Slots {
    fn path(&self, slot: Slot) -> PathBuf {
        match slot {
            Slot::Newer => self.0.join("checkpoint"),
            Slot::Older => self.0.join("checkpoint.old"),
            Slot::Landmark(index) => self.0.join(LANDMARKS).join(index.to_string()),
        }
    }

    pub fn push(&self, bytes: &[u8]) -> io::Result<()> {
        unless_missing(fs::rename(self.path(Slot::Newer), self.path(Slot::Older)))?;
        fs::write(self.path(Slot::Newer), bytes)
    }

    pub fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(self.0.join(LANDMARKS))?;
        fs::write(self.path(Slot::Landmark(index)), bytes)
    }

    pub fn drop_landmarks(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(self.0.join(LANDMARKS)))
    }

    pub fn read(&self, slot: Slot) -> io::Result<Vec<u8>> {
        fs::read(self.path(slot))
    }
}

pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
