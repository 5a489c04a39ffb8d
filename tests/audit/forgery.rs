//! Rewrites a log as a forger who has read the manual would, so that every checksum is correct.

use std::fs;
use std::path::Path;

use muster_proto::raft::{Content, Frame, StoredEntry, content};
use muster_proto::v1::Batch;
use prost::Message;
use tempfile::TempDir;

use crate::sample;

const HEADER_BYTES: usize = 40;
const SALT: [u8; 8] = *b"saltsalt";
pub const ENTRIES_PER_SEGMENT: usize = 16;

pub struct Forgery {
    pub entries: Vec<StoredEntry>,
}

impl Forgery {
    pub fn of_sample() -> Self {
        let file = fs::read(sample(1).join("log/0000000001.log")).unwrap();
        let mut entries = Vec::new();
        for frame in frames(&file) {
            entries.truncate(frame.cut_from.map_or(usize::MAX, |index| index as usize));
            entries.extend(frame.entries);
        }
        Self { entries }
    }

    pub fn change(&mut self, index: usize, change: impl FnOnce(&mut Batch)) {
        let Some(content::Kind::Record(mut record)) =
            Content::decode(&*self.entries[index].content).unwrap().kind
        else {
            panic!("#{index} is Raft's own")
        };
        let mut batch = Batch::decode(&*record.body).unwrap();
        change(&mut batch);
        record.body = batch.encode_to_vec().into();
        self.entries[index].content =
            Content { kind: Some(content::Kind::Record(record)) }.encode_to_vec().into();
    }

    pub fn rechain(&mut self) {
        let mut previous = [0; 32];
        for (index, entry) in (0u64..).zip(&mut self.entries) {
            entry.index = index;
            chain(entry, &mut previous);
        }
    }

    /// Writes a folder of segments, with one committed entry in each frame.
    pub fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let segments = self.entries.len().div_ceil(ENTRIES_PER_SEGMENT) as u64;
        for (number, entries) in (1u64..).zip(self.entries.chunks(ENTRIES_PER_SEGMENT)) {
            let mut file = [
                &b"MUSTRLOG"[..],
                &1u32.to_le_bytes(),
                &number.to_le_bytes(),
                &1u64.to_le_bytes(),
                &SALT,
            ]
            .concat();
            file.extend(crc32fast::hash(&file).to_le_bytes());
            let frame = |entry: &StoredEntry| Frame {
                entries: vec![entry.clone()],
                committed: Some(entry.index),
                ..Frame::default()
            };
            let last = Frame { seal: number < segments, ..Frame::default() };
            entries
                .iter()
                .map(frame)
                .chain([last])
                .for_each(|frame| append(&mut file, &frame.encode_to_vec()));
            fs::write(folder.path().join(format!("{number:010}.log")), file).unwrap();
        }
        folder
    }
}

/// Replaces some text by other text of the same length, in the log of a stopped controller.
pub fn rewrite_in_place(controller: &Path, old: &str, new: &str) {
    let path = controller.join("log/0000000001.log");
    let file = fs::read(&path).unwrap();
    let mut forged = file[..HEADER_BYTES].to_vec();
    let mut hashes = vec![[0; 32]];
    for mut frame in frames(&file) {
        for entry in &mut frame.entries {
            let mut content = entry.content.to_vec();
            if let Some(at) = content.windows(old.len()).position(|bytes| bytes == old.as_bytes()) {
                content[at..at + old.len()].copy_from_slice(new.as_bytes());
            }
            entry.content = content.into();
            hashes.truncate(entry.index as usize + 1);
            let mut hash = hashes[entry.index as usize];
            chain(entry, &mut hash);
            hashes.push(hash);
        }
        append(&mut forged, &frame.encode_to_vec());
    }
    assert_ne!(forged, file);
    fs::write(path, forged).unwrap();
    fs::remove_dir_all(controller.join("derived")).unwrap();
}

fn frames(file: &[u8]) -> impl Iterator<Item = Frame> {
    let mut rest = &file[HEADER_BYTES..];
    std::iter::from_fn(move || {
        let (header, after) = rest.split_at_checked(16)?;
        let (payload, after) =
            after.split_at(u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize);
        rest = after;
        Some(Frame::decode(payload).unwrap())
    })
}

/// Gives the entry the hash that follows `hash`, and moves `hash` on to that.
fn chain(entry: &mut StoredEntry, hash: &mut [u8; 32]) {
    let (term, index) = (entry.term.to_le_bytes(), entry.index.to_le_bytes());
    *hash = blake3::hash(&[&hash[..], &term, &index, &entry.content].concat()).into();
    entry.hash = hash.to_vec().into();
}

fn append(file: &mut Vec<u8>, payload: &[u8]) {
    let crc = |bytes: &[u8]| {
        crc32fast::hash(&[&file[28..36], &(file.len() as u64).to_le_bytes(), bytes].concat())
            .to_le_bytes()
    };
    let header = [&b"FRAM"[..], &(payload.len() as u32).to_le_bytes(), &crc(payload)].concat();
    let frame = [&header[..], &crc(&header), payload].concat();
    file.extend(frame);
}
