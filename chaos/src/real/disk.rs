//! A controller's folder on a file system of its own, which can be filled.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::tool;

/// The file system takes only the memory that it uses.
const SIZE_BYTES: u64 = 4 << 30;
/// Room for what the controller writes while the file system shrinks.
const SLACK_BYTES: u64 = 16 << 20;
/// A try fails if the controller writes more than the slack meanwhile. It does so when it writes its
/// reserve again, which is four times the slack.
const SHRINK_TRIES: u32 = 8;

pub struct FillableDisk(PathBuf);

impl FillableDisk {
    /// Moves the folder's files onto a new tmpfs in the same place.
    pub fn under(folder: PathBuf) -> Result<Self> {
        let before = folder.with_extension("before");
        fs::rename(&folder, &before)?;
        fs::create_dir(&folder)?;
        let options = format!("size={SIZE_BYTES}");
        tool(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&folder))?;
        tool(Command::new("cp").arg("-aT").args([&before, &folder]))?;
        fs::remove_dir_all(before)?;
        Ok(Self(folder))
    }

    /// Leaves no free block. A file can still grow to the end of its last one.
    pub fn fill(&self) -> Result<()> {
        if !(0..SHRINK_TRIES).any(|_| self.shrink().is_ok()) {
            self.shrink()?;
        }
        let mut zeros = io::Read::take(io::repeat(0), SIZE_BYTES);
        let filled = io::copy(&mut zeros, &mut File::create(self.ballast())?);
        let is_full = filled.as_ref().is_err_and(|error| error.kind() == ErrorKind::StorageFull);
        ensure!(is_full, "cannot fill {}: {filled:?}", self.0.display());
        Ok(())
    }

    /// As `fill`, and also takes away the controller's reserve file.
    pub fn fill_without_reserve(&self) -> Result<()> {
        self.fill()?;
        // The blocks stay taken, under a name that the controller does not know.
        match fs::rename(self.0.join(muster_raft::RESERVE), self.ballast().with_extension("more")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => Ok(renamed?),
        }
    }

    pub fn make_room(&self) -> Result<()> {
        fs::remove_file(self.ballast())?;
        let _ = fs::remove_file(self.ballast().with_extension("more"));
        self.resize(SIZE_BYTES)
    }

    /// Copies the files to a folder that outlasts the tmpfs.
    pub fn preserve(&self) -> Result<()> {
        tool(Command::new("cp").arg("-aT").args([&self.0, &self.0.with_extension("kept")]))
            .map(drop)
    }

    fn shrink(&self) -> Result<()> {
        let usage = nix::sys::statvfs::statvfs(&self.0)?;
        self.resize((usage.blocks() - usage.blocks_free()) * usage.fragment_size() + SLACK_BYTES)
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        let options = format!("remount,size={bytes}");
        tool(Command::new("mount").args(["-o", &options]).arg(&self.0)).map(drop)
    }

    fn ballast(&self) -> PathBuf {
        self.0.join("ballast")
    }
}
