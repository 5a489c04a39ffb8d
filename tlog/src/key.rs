//! Named Ed25519 keys. The public half is written `NAME+ID+BASE64`.

use std::fmt;
use std::str::FromStr;

use ring::digest::{SHA256, digest};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::text::{Malformed, decode, encode};

const NAME_BYTES: usize = 255;

/// What a key signs. The value is the signature type of signed-note.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRole {
    Log = 1,
    Witness = 4,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifierKey {
    name: String,
    role: KeyRole,
    public: [u8; 32],
}

pub struct SigningKey {
    verifier: VerifierKey,
    pair: Ed25519KeyPair,
}

pub(crate) fn is_name_character(character: char) -> bool {
    !(character.is_whitespace() || character.is_control() || character == '+')
}

pub(crate) fn check_name(name: &str) -> Result<(), Malformed> {
    if (1..=NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character) {
        Ok(())
    } else {
        Err(Malformed("a key's name must have 1 to 255 bytes, with no space and no +"))
    }
}

impl VerifierKey {
    /// A log's key is named after the log's origin.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn role(&self) -> KeyRole {
        self.role
    }

    fn typed_bytes(&self) -> Vec<u8> {
        [&[self.role as u8][..], &self.public].concat()
    }

    pub(crate) fn id(&self) -> u32 {
        let hash = digest(&SHA256, &[self.name.as_bytes(), b"\n", &self.typed_bytes()].concat());
        u32::from_be_bytes(*hash.as_ref().first_chunk().expect("a hash has 32 bytes"))
    }

    /// The name and the id, which tell one key from another.
    pub(crate) fn label(&self) -> String {
        format!("{}+{:08x}", self.name, self.id())
    }

    pub(crate) fn accepts(&self, message: &str, signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, self.public).verify(message.as_bytes(), signature).is_ok()
    }
}

impl fmt::Display for VerifierKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}+{}", self.label(), encode(&self.typed_bytes()))
    }
}

impl FromStr for VerifierKey {
    type Err = Malformed;

    /// Ignores white space around the key, and a byte order mark before it.
    fn from_str(text: &str) -> Result<Self, Malformed> {
        let no_key = Malformed("a key is one line, NAME+ID+BASE64");
        let text = text.trim_start_matches('\u{feff}').trim();
        let (name, rest) = text.split_once('+').ok_or(no_key)?;
        let (id, bytes) = rest.split_once('+').ok_or(no_key)?;
        check_name(name)?;
        let bytes = decode(bytes).ok_or(no_key)?;
        let (&role, public) = bytes.split_first().ok_or(no_key)?;
        let role = [KeyRole::Log, KeyRole::Witness].into_iter().find(|&known| known as u8 == role);
        let (Some(role), Ok(public)) = (role, public.try_into()) else {
            return Err(Malformed("the key is not an Ed25519 key"));
        };
        let key = Self { name: name.into(), role, public };
        if u32::from_str_radix(id, 16) != Ok(key.id()) {
            return Err(Malformed("the key's id does not fit its name and bytes"));
        }
        Ok(key)
    }
}

impl SigningKey {
    /// Any 32 secret bytes are a seed, and the same seed gives the same key.
    pub fn from_seed(name: &str, role: KeyRole, seed: &[u8; 32]) -> Result<Self, Malformed> {
        check_name(name)?;
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).expect("the seed has 32 bytes");
        let public = pair.public_key().as_ref().try_into().expect("a public key has 32 bytes");
        Ok(Self { verifier: VerifierKey { name: name.into(), role, public }, pair })
    }

    pub fn verifier(&self) -> &VerifierKey {
        &self.verifier
    }

    pub(crate) fn sign(&self, message: &str) -> Vec<u8> {
        self.pair.sign(message.as_bytes()).as_ref().to_vec()
    }
}
