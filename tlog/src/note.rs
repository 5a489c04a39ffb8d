//! A signed note: lines of text, an empty line, and one line for each signature.

use std::fmt;
use std::str::FromStr;

use crate::Unproven;
use crate::key::{VerifierKey, check_name};
use crate::text::{Malformed, decode, encode};

const SIGNATURES: usize = 100;
const SIGNATURE_PREFIX: &str = "\u{2014} ";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    /// Ends with a newline.
    pub text: String,
    pub signatures: Vec<NoteSignature>,
}

/// One line of signature. It is read without its newline, and written with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NoteSignature {
    name: String,
    key_id: u32,
    bytes: Vec<u8>,
}

impl Note {
    /// Has `check` judge each signature by `key`, and returns what it made of the last. Signatures by
    /// other keys are ignored.
    pub fn signed_by<T>(
        &self,
        key: &VerifierKey,
        check: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T, Unproven> {
        let mut result = Err(Unproven::Unsigned(key.label()));
        for signature in self.signatures.iter().filter(|signature| signature.is_by(key)) {
            result = Ok(check(&signature.bytes).ok_or(Unproven::BadSignature(key.label()))?);
        }
        result
    }
}

impl NoteSignature {
    pub(crate) fn new(key: &VerifierKey, bytes: Vec<u8>) -> Self {
        Self { name: key.name().into(), key_id: key.id(), bytes }
    }

    /// The name of the key that the signature claims to be by.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_by(&self, key: &VerifierKey) -> bool {
        self.name == key.name() && self.key_id == key.id()
    }
}

impl fmt::Display for Note {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", self.text)?;
        self.signatures.iter().try_for_each(|signature| signature.fmt(out))
    }
}

impl FromStr for Note {
    type Err = Malformed;

    fn from_str(note: &str) -> Result<Self, Malformed> {
        if note.chars().any(|character| character.is_control() && character != '\n') {
            return Err(Malformed("a signed note may hold no control character"));
        }
        let (text, signatures) = note
            .strip_suffix('\n')
            .and_then(|note| note.rsplit_once("\n\n"))
            .ok_or(Malformed("a signed note ends with an empty line and lines of signatures"))?;
        if signatures.split('\n').count() > SIGNATURES {
            return Err(Malformed("a signed note may have 100 signatures"));
        }
        let signatures = signatures.split('\n').map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self { text: format!("{text}\n"), signatures })
    }
}

impl fmt::Display for NoteSignature {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bytes = [&self.key_id.to_be_bytes()[..], &self.bytes].concat();
        writeln!(out, "{SIGNATURE_PREFIX}{} {}", self.name, encode(&bytes))
    }
}

impl FromStr for NoteSignature {
    type Err = Malformed;

    fn from_str(line: &str) -> Result<Self, Malformed> {
        let malformed = Malformed("a signature is an em dash, a key's name and base64");
        let fields = line.strip_prefix(SIGNATURE_PREFIX).and_then(|rest| rest.split_once(' '));
        let (name, bytes) = fields.ok_or(malformed)?;
        check_name(name)?;
        let bytes = decode(bytes).ok_or(malformed)?;
        let (key_id, bytes) = bytes.split_first_chunk().ok_or(malformed)?;
        Ok(Self { name: name.into(), key_id: u32::from_be_bytes(*key_id), bytes: bytes.into() })
    }
}
