//! Remembers which NSS sources have returned a user or a group on this host, with a few uids from
//! each.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

const UIDS_PER_SOURCE: usize = 8;

/// Maps each source's name to the uids that it has returned, newest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UidsBySource(BTreeMap<String, Vec<u32>>);

impl UidsBySource {
    /// Each line holds a source and its uids. A missing file or a damaged entry is skipped.
    pub fn load(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap_or_default();
        let entries = text.lines().filter_map(|line| {
            let mut words = line.split_whitespace();
            Some((words.next()?.into(), words.filter_map(|uid| uid.parse().ok()).collect()))
        });
        Self(entries.collect())
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let line = |(source, uids): (&String, &Vec<u32>)| {
            format!("{source} {}\n", Vec::from_iter(uids.iter().map(u32::to_string)).join(" "))
        };
        let draft = path.with_added_extension(std::process::id().to_string());
        let written = fs::write(&draft, String::from_iter(self.0.iter().map(line)));
        written
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    pub(super) fn add(&mut self, source: &str, uid: Option<u32>) {
        let uids = self.0.entry(source.into()).or_default();
        if let Some(uid) = uid.filter(|uid| !uids.contains(uid)) {
            uids.insert(0, uid);
            uids.truncate(UIDS_PER_SOURCE);
        }
    }

    /// Returns the source's uids, or `None` if the source has never returned anything.
    pub(super) fn of(&self, source: &str) -> Option<Vec<u32>> {
        self.0.get(source).cloned()
    }
}
