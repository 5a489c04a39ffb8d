//! A unit's `outcome` file, which holds a length, a checksum and the message.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{fs, io};

use muster_proto::v1::Outcome;
use prost::Message;

use super::{UnitFolder, private};

pub(super) const FILE_NAME: &str = "outcome";
pub(super) const FILE_BYTES: usize = 4096;
/// The rest of the file holds the largest usage and curves.
const DETAIL_BYTES: usize = 1500;

/// The file and the two folders that lead to it. They are held open, because the agent may remove
/// the unit as soon as it has read the outcome.
pub struct OutcomeFile {
    file: File,
    folders: Vec<File>,
}

impl OutcomeFile {
    /// Makes the outcome readable. It is durable only after [`sync`](Self::sync).
    pub fn write(&self, outcome: &Outcome) -> io::Result<()> {
        let detail = &outcome.detail[..outcome.detail.floor_char_boundary(DETAIL_BYTES)];
        let message = Outcome { detail: detail.into(), ..outcome.clone() }.encode_to_vec();
        let mut record = (message.len() as u32).to_le_bytes().to_vec();
        record.extend(crc32fast::hash(&message).to_le_bytes());
        record.extend(message);
        self.file.write_all_at(&record, 0)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        self.folders.iter().try_for_each(File::sync_all)
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }
}

impl UnitFolder {
    pub fn open_outcome(&self) -> io::Result<OutcomeFile> {
        Ok(OutcomeFile {
            file: private().create(true).open(self.0.join(FILE_NAME))?,
            folders: self.0.ancestors().take(2).map(File::open).collect::<io::Result<_>>()?,
        })
    }

    /// Makes the outcome durable.
    pub fn record_outcome(&self, outcome: &Outcome) -> io::Result<()> {
        let file = self.open_outcome()?;
        file.write(outcome)?;
        file.sync()
    }

    /// Returns `None` if no outcome is recorded, or a power cut has torn the record.
    pub fn outcome(&self) -> io::Result<Option<Outcome>> {
        let decode = |record: &[u8]| {
            let (length, rest) = record.split_first_chunk()?;
            let (checksum, rest) = rest.split_first_chunk()?;
            let message = rest.get(..u32::from_le_bytes(*length) as usize)?;
            let is_whole = crc32fast::hash(message) == u32::from_le_bytes(*checksum);
            Outcome::decode(message).ok().filter(|_| is_whole && !message.is_empty())
        };
        match fs::read(self.0.join(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            record => Ok(decode(&record?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::UseCurves;
    use muster_slurm::curves::MOST_POINTS;

    use super::*;

    #[test]
    fn an_outcome_fits_its_room_and_damage_is_noticed() {
        let spool = tempfile::tempdir().unwrap();
        let folder = UnitFolder(spool.path().join("1.0"));
        folder.create().unwrap();
        assert_eq!(folder.outcome().unwrap(), None);

        let full = || vec![u64::MAX; MOST_POINTS as usize];
        let curves = Some(Box::new(UseCurves {
            cpu_ms: full(),
            memory_mib_s: full(),
            gpu_ms: full(),
            gpu_memory_mib_s: full(),
            ..UseCurves::default()
        }));
        let largest = Outcome { detail: "€".repeat(9000), curves, ..Outcome::default() };
        folder.record_outcome(&largest).unwrap();
        assert_eq!(folder.outcome().unwrap().unwrap().detail, "€".repeat(DETAIL_BYTES / 3));
        let file = private().open(folder.0.join("outcome")).unwrap();
        assert_eq!(file.metadata().unwrap().len(), FILE_BYTES as u64);

        file.write_all_at(&[0; 3], 11).unwrap();
        assert_eq!(folder.outcome().unwrap(), None);
    }

    #[test]
    fn a_late_write_misses_a_new_unit_with_the_same_id() {
        let spool = tempfile::tempdir().unwrap();
        let folder = UnitFolder(spool.path().join("1.0"));
        folder.create().unwrap();
        let file = folder.open_outcome().unwrap();
        assert!(!file.is_removed());

        folder.remove().unwrap();
        folder.create().unwrap();
        file.write(&Outcome { exit_code: 1, ..Outcome::default() }).unwrap();
        assert!(file.is_removed());
        assert_eq!(folder.outcome().unwrap(), None);
    }
}
