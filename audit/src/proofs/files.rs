//! Reads the keys, checkpoints and receipts that users have kept.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use muster_client::console::Exit;
use muster_tlog::witness::ConsistencyProof;
use muster_tlog::{InclusionProof, KeyRole, Malformed, SignedCheckpoint, VerifierKey};

/// Enough for a receipt with a hundred cosignatures.
const FILE_BYTES: u64 = 64 << 10;

pub fn fault(path: &Path, cause: impl Display) -> Exit {
    Exit::error(format_args!("{}: {cause}", path.display()))
}

/// Undoes what editors and mail programs do to a text: a byte order mark, other line ends, and white
/// space at the ends of lines and of the whole.
fn read_text(path: &Path) -> Result<String, Exit> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| fault(path, cause))? as u64 > FILE_BYTES {
        return Err(fault(path, "a key, checkpoint or receipt may have 64 KiB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| fault(path, "the file is not in UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n");
    Ok(text.split(['\n', '\r']).flat_map(|line| [line.trim_end(), "\n"]).collect())
}

/// `what` is what the file should hold, such as "a receipt".
pub fn read<T: FromStr<Err = Malformed>>(path: &Path, what: &str) -> Result<T, Exit> {
    read_text(path)?.parse().map_err(|cause| fault(path, format_args!("not {what}: {cause}")))
}

pub fn read_key(path: &Path, role: KeyRole) -> Result<VerifierKey, Exit> {
    let what = match role {
        KeyRole::Log => "what `muster log key` prints",
        KeyRole::Witness => "a witness's key",
    };
    let key: VerifierKey = read(path, what)?;
    let other_role = || fault(path, format_args!("not {what}: it is the key of {}", key.name()));
    if key.role() == role { Ok(key) } else { Err(other_role()) }
}

/// Reads a checkpoint, which may be the one at the end of a receipt or of a consistency proof.
pub fn read_checkpoint(path: &Path) -> Result<SignedCheckpoint, Exit> {
    let text = read_text(path)?;
    let of_receipt = text.parse().map(|proof: InclusionProof| proof.checkpoint);
    let of_proof = |_| text.parse().map(|proof: ConsistencyProof| proof.checkpoint);
    let checkpoint = of_receipt.or_else(of_proof).or_else(|_| text.parse());
    checkpoint.map_err(|cause| fault(path, format_args!("not a checkpoint: {cause}")))
}
