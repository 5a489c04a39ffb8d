//! Rewrites a log as a forger who has read the manual would, so that every checksum is correct.

use std::fs;

use muster_proto::raft::{Content, Frame, StoredEntry, content};
use muster_proto::v1::Batch;
use prost::Message;
use tempfile::TempDir;

use crate::sample;

const SALT: [u8; 8] = *b"saltsalt";
pub const ENTRIES_PER_SEGMENT: usize = 16;

pub struct Forgery {
    pub entries: Vec<StoredEntry>,
}

impl Forgery {
    pub fn of_sample() -> Self {
        let file = fs::read(sample(1).join("log/0000000001.log")).unwrap();
        let mut rest = &file[40..];
        let mut entries = Vec::new();
        while let Some((header, after)) = rest.split_at_checked(16) {
            let (payload, after) =
                after.split_at(u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize);
            let frame = Frame::decode(payload).unwrap();
            entries.truncate(frame.cut_from.map_or(usize::MAX, |index| index as usize));
            entries.extend(frame.entries);
            rest = after;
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
            let linked =
                [&previous[..], &entry.term.to_le_bytes(), &index.to_le_bytes(), &entry.content]
                    .concat();
            previous = blake3::hash(&linked).into();
            entry.index = index;
            entry.hash = previous.to_vec().into();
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

fn append(file: &mut Vec<u8>, payload: &[u8]) {
    let crc = |bytes: &[u8]| {
        crc32fast::hash(&[&SALT[..], &(file.len() as u64).to_le_bytes(), bytes].concat())
            .to_le_bytes()
    };
    let header = [&b"FRAM"[..], &(payload.len() as u32).to_le_bytes(), &crc(payload)].concat();
    let frame = [&header[..], &crc(&header), payload].concat();
    file.extend(frame);
}
