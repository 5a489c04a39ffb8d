//! The cluster's certificate authority.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::credentials::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
use super::identity::{CONTROLLER_NAME, agent_name};
use super::{Error, Identity, Role, read};

/// Signed heads are checked by this one too.
const ALGORITHM: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P384_SHA384;
const CA_KEY_FILE: &str = "ca.key";

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes a new authority and keeps it in `folder`.
    pub fn create(folder: &Path) -> Result<Self, Error> {
        let key = KeyPair::generate_for(ALGORITHM)?;
        let certificate = Self::params().self_signed(&key)?.pem();
        write_private(folder, &[(CA_KEY_FILE, &key.serialize_pem()), (CA_FILE, &certificate)])?;
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        let key = KeyPair::from_pem(&read(folder.join(CA_KEY_FILE))?)?;
        Ok(Self {
            certificate: read(folder.join(CA_FILE))?,
            issuer: Issuer::new(Self::params(), key),
        })
    }

    /// Writes into `folder` what [`Credentials::load`](super::Credentials::load) reads.
    pub fn issue(&self, identity: &Identity, folder: &Path) -> Result<(), Error> {
        let mut params = CertificateParams::new([match identity.role {
            Role::Controller => CONTROLLER_NAME.to_owned(),
            Role::Agent => agent_name(&identity.host),
        }])?;
        params.distinguished_name = named(&identity.host);
        params.distinguished_name.push(DnType::OrganizationalUnitName, identity.role.as_str());
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(ALGORITHM)?;
        let certificate = valid(params).signed_by(&key, &self.issuer)?.pem();
        write_private(
            folder,
            &[
                (CA_FILE, &self.certificate),
                (KEY_FILE, &key.serialize_pem()),
                (CERTIFICATE_FILE, &certificate),
            ],
        )
    }

    fn params() -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name = named("Muster cluster CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        valid(params)
    }
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Nothing renews a certificate, so none may expire, nor be locked out by a wrong clock.
fn valid(mut params: CertificateParams) -> CertificateParams {
    params.not_before = rcgen::date_time_ymd(1975, 1, 1);
    params.not_after = rcgen::date_time_ymd(2200, 1, 1);
    params
}

fn write_private(folder: &Path, files: &[(&str, &str)]) -> Result<(), Error> {
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        for (name, text) in files {
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(folder.join(name))?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
        }
        File::open(folder)?.sync_all()
    };
    write().map_err(|cause| Error::File { path: folder.to_owned(), cause })
}
