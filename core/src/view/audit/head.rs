//! The text that a controller signs for a head, and the check of that signature.

use muster_proto::tls::Signature;
use muster_proto::v1::Head;

pub fn statement(Head { cluster, epoch, index, hash, time_ms, .. }: &Head) -> Vec<u8> {
    format!("muster head 1\n{cluster}\n{epoch}\n{index}\n{hash}\n{time_ms}\n").into()
}

/// The controller that signed the head, under the CA with this PEM certificate. `None` if the head
/// is unsigned.
pub fn check_signature(head: &Head, ca: &str) -> Result<Option<String>, &'static str> {
    if head.certificate.is_empty() && head.signature.is_empty() {
        return Ok(None);
    }
    let signature =
        Signature { certificate: head.certificate.to_vec(), bytes: head.signature.to_vec() };
    signature.signer(&statement(head), ca).map(Some)
}
