//! A witness's folder: its key, the last checkpoint that it cosigned for each log, and its alarms.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use muster_tlog::{KeyRole, SignedCheckpoint, SigningKey, VerifierKey};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::NamedTempFile;

const SECRET: &str = "secret";
const PUBLIC_KEY: &str = "key";
const CHECKPOINTS: &str = "checkpoints";
const ALARMS: &str = "alarms";
/// Further alarms are not raised until some have been removed.
const MOST_ALARMS: usize = 1000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub struct WitnessFolder(pub PathBuf);

/// Adds the path to an error's message.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}

fn read<T: std::str::FromStr<Err = muster_tlog::Malformed>>(path: &Path) -> io::Result<Option<T>> {
    match fs::read_to_string(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        text => text.and_then(|text| text.parse().map(Some).map_err(io::Error::other)),
    }
    .map_err(at(path))
}

fn file_name(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

impl WitnessFolder {
    /// Makes the folder if need be. No other witness can use it while the returned file is open.
    pub fn lock(&self) -> io::Result<File> {
        for path in [CHECKPOINTS, ALARMS].map(|name| self.0.join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(at(&path))?;
        }
        let folder = File::open(&self.0).map_err(at(&self.0))?;
        let in_use = |_| at(&self.0)(io::Error::other("another witness is using this folder"));
        folder.try_lock().map_err(in_use)?;
        Ok(folder)
    }

    /// The new file is whole and on the disk when this returns.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let write = || {
            let mut file = NamedTempFile::new_in(&self.0)?;
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(path.parent().unwrap_or(&self.0))?.sync_all()
        };
        write().map_err(at(path))
    }

    pub fn public_key(&self) -> io::Result<Option<VerifierKey>> {
        read(&self.0.join(PUBLIC_KEY))
    }

    /// Returns the witness's key, which the first call makes under `new_name`.
    pub fn key(&self, new_name: &str) -> io::Result<SigningKey> {
        let path = self.0.join(SECRET);
        let from_seed = |name: &str, seed| {
            SigningKey::from_seed(name, KeyRole::Witness, &seed).map_err(io::Error::other)
        };
        if let Some(public) = self.public_key()? {
            let seed = fs::read(&path).map_err(at(&path))?.try_into().unwrap_or_default();
            let key = from_seed(public.name(), seed)?;
            let damaged =
                || at(&path)(io::Error::other("this is not the secret of the file `key`"));
            return (*key.verifier() == public).then_some(key).ok_or_else(damaged);
        }
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|cause| io::Error::other(cause.to_string()))?;
        let key = from_seed(new_name, seed)?;
        self.write(&path, &seed)?;
        self.write(&self.0.join(PUBLIC_KEY), format!("{}\n", key.verifier()).as_bytes())?;
        Ok(key)
    }

    fn checkpoint_path(&self, origin: &str) -> PathBuf {
        self.0.join(CHECKPOINTS).join(file_name(origin))
    }

    pub fn checkpoint(&self, origin: &str) -> io::Result<Option<SignedCheckpoint>> {
        read(&self.checkpoint_path(origin))
    }

    pub fn keep(&self, checkpoint: &SignedCheckpoint) -> io::Result<()> {
        let path = self.checkpoint_path(&checkpoint.claimed().origin);
        self.write(&path, checkpoint.to_string().as_bytes())
    }

    fn files(&self, subfolder: &str) -> io::Result<Vec<PathBuf>> {
        let path = self.0.join(subfolder);
        let entries = fs::read_dir(&path).map_err(at(&path))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }

    /// Each log's last checkpoint, with its file.
    pub fn checkpoints(&self) -> io::Result<Vec<(PathBuf, SignedCheckpoint)>> {
        let mut found = Vec::new();
        for path in self.files(CHECKPOINTS)? {
            found.extend(read(&path)?.map(|checkpoint| (path, checkpoint)));
        }
        Ok(found)
    }

    /// Keeps an alarm's report, and returns its file. Returns `None` if an alarm of this name was raised
    /// before.
    pub fn keep_alarm(&self, name: &str, report: &str) -> io::Result<Option<PathBuf>> {
        let path = self.0.join(ALARMS).join(file_name(name));
        if path.exists() || self.files(ALARMS)?.len() >= MOST_ALARMS {
            return Ok(None);
        }
        self.write(&path, report.as_bytes())?;
        Ok(Some(path))
    }

    /// Each alarm's file and first line.
    pub fn alarms(&self) -> io::Result<Vec<(PathBuf, String)>> {
        let summary = |path: PathBuf| {
            let report = fs::read_to_string(&path).map_err(at(&path))?;
            Ok((path, report.lines().next().unwrap_or_default().to_owned()))
        };
        self.files(ALARMS)?.into_iter().map(summary).collect()
    }
}
