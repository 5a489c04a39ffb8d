//! Ways to ruin the files of a stopped controller.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileDamage {
    FlipInSegment,
    DeleteSegment,
    ShortenAttachments,
    DeleteEverything,
    FlipInCheckpoints,
    DeleteCheckpoints,
    FlipInIndex,
    ShortenIndex,
    DeleteIndex,
}

impl FileDamage {
    /// After any of these, the controller must refuse to start.
    pub const TO_THE_LOG: [Self; 4] = [
        Self::FlipInSegment,
        Self::DeleteSegment,
        Self::ShortenAttachments,
        Self::DeleteEverything,
    ];
    /// After any of these, the controller must recover by itself.
    pub const TO_WHAT_IS_DERIVED: [Self; 5] = [
        Self::FlipInCheckpoints,
        Self::DeleteCheckpoints,
        Self::FlipInIndex,
        Self::ShortenIndex,
        Self::DeleteIndex,
    ];

    /// Returns the files that were damaged. A new controller has no checkpoint and no index to damage.
    pub fn inflict(self, data: &Path, rng: &mut Rng) -> Result<Vec<PathBuf>> {
        let one_of = |folder: &str, rng: &mut Rng| {
            let found = rng.choice(contents(&data.join(folder))?);
            found.map(|file| vec![file]).with_context(|| format!("{folder} is empty"))
        };
        let files = match self {
            Self::FlipInSegment | Self::DeleteSegment => one_of("log", rng)?,
            Self::ShortenAttachments => one_of("attachments", rng)?,
            Self::DeleteEverything => contents(data)?,
            Self::FlipInCheckpoints | Self::DeleteCheckpoints => contents(&data.join("derived"))?,
            Self::FlipInIndex | Self::ShortenIndex | Self::DeleteIndex => {
                contents(&data.join("derived/index"))?
            }
        };
        let files =
            files.into_iter().filter(|file| file.is_file() || self == Self::DeleteEverything);
        files.map(|file| self.harm(&file, rng).map(|()| file)).collect()
    }

    fn harm(self, path: &Path, rng: &mut Rng) -> Result<()> {
        if path.is_dir() {
            return Ok(fs::remove_dir_all(path)?);
        }
        let file = File::options().read(true).write(true).open(path)?;
        // The offset is in the first half, since damage to a log's last write cannot be told from a
        // crash.
        let place = rng.u64(..=file.metadata()?.len() / 2);
        match self {
            Self::FlipInSegment | Self::FlipInCheckpoints | Self::FlipInIndex => {
                let mut byte = [0];
                file.read_at(&mut byte, place)?;
                file.write_all_at(&[byte[0] ^ (1 << rng.u8(..8))], place)?;
            }
            Self::ShortenAttachments | Self::ShortenIndex => file.set_len(place)?,
            Self::DeleteSegment
            | Self::DeleteEverything
            | Self::DeleteCheckpoints
            | Self::DeleteIndex => fs::remove_file(path)?,
        }
        Ok(())
    }
}

/// Lists a folder in order, without its empty files.
fn contents(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.metadata().is_ok_and(|it| it.is_dir() || it.len() > 0));
    paths.sort();
    Ok(paths)
}
