//! Keys, which are all on the curve P-256. Only the public half of a host's key leaves the host.

use bytes::Bytes;
use rcgen::{KeyPair, PublicKeyData, SignatureAlgorithm};

use super::Error;

/// Signed heads are checked with this algorithm too.
const ALGORITHM: &SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
const POINT_BYTES: usize = 65;

pub struct PrivateKey(pub(super) KeyPair);

impl PrivateKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(KeyPair::generate_for(ALGORITHM)?))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(Bytes::copy_from_slice(self.0.der_bytes()))
    }

    pub(super) fn pem(&self) -> String {
        self.0.serialize_pem()
    }
}

/// A public key, as an uncompressed point.
#[derive(Clone, Debug)]
pub struct PublicKey(Bytes);

impl TryFrom<Bytes> for PublicKey {
    type Error = tonic::Status;

    fn try_from(point: Bytes) -> Result<Self, Self::Error> {
        let is_sound = point.len() == POINT_BYTES && point[0] == 4;
        is_sound.then_some(Self(point)).ok_or(Self::Error::invalid_argument("not a key on P-256"))
    }
}

impl From<PublicKey> for Bytes {
    fn from(key: PublicKey) -> Self {
        key.0
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        ALGORITHM
    }
}
