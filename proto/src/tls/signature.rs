//! Statements that a controller signs with its key, and that anyone can check with the CA's certificate.

use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use tokio_rustls::rustls::SignatureScheme;
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{Credentials, Error, Identity, Role};

#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// The signer's certificate, in DER.
    pub certificate: Vec<u8>,
    pub bytes: Vec<u8>,
}

impl Credentials {
    pub fn sign(&self, statement: &[u8]) -> Result<Signature, Error> {
        let certified = self.0.certified();
        let signer = certified.key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
        let bytes = signer.ok_or(rcgen::Error::UnsupportedSignatureAlgorithm)?.sign(statement)?;
        Ok(Signature { certificate: certified.end_entity_cert()?.to_vec(), bytes })
    }
}

impl Signature {
    /// Verifies the signature against the CA's PEM certificate, and returns the name of the
    /// controller that signed.
    pub fn signer(&self, statement: &[u8], ca: &str) -> Result<String, &'static str> {
        let no_ca = "the log holds no certificate to check it by";
        let (_, ca) = parse_x509_pem(ca.as_bytes()).or(Err(no_ca))?;
        let ca = ca.parse_x509().or(Err(no_ca))?;
        let (_, own) =
            X509Certificate::from_der(&self.certificate).or(Err("its certificate is damaged"))?;
        own.verify_signature(Some(ca.public_key()))
            .or(Err("its certificate is not from this log's CA"))?;
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &own.public_key().subject_public_key.data)
            .verify(statement, &self.bytes)
            .or(Err("its signature does not fit what it says"))?;
        let signer = Identity::of(&own).filter(|it| it.role == Role::Controller);
        signer.map(|signer| signer.host).ok_or("its certificate is not a controller's")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Authority, TlsFolder};
    use super::*;

    fn host(role: Role) -> Credentials {
        let scratch = tempfile::tempdir().unwrap();
        let folder = TlsFolder::at(scratch.path());
        let authority = Authority::generate().unwrap();
        authority.issue(&Identity::founder("h", role), Duration::ZERO, &folder).unwrap();
        Credentials::load(&folder).unwrap()
    }

    #[test]
    fn only_this_clusters_controller_can_have_said_it() {
        let controller = host(Role::Controller);
        let agent = host(Role::Agent);
        let signed = controller.sign(b"so").unwrap();
        assert_eq!(signed.signer(b"so", controller.ca()).as_deref(), Ok("h"));
        assert!(signed.signer(b"not so", controller.ca()).unwrap_err().contains("signature"));
        assert!(signed.signer(b"so", agent.ca()).unwrap_err().contains("CA"));
        let by_agent = agent.sign(b"so").unwrap().signer(b"so", agent.ca());
        assert!(by_agent.unwrap_err().contains("not a controller's"));
    }
}
