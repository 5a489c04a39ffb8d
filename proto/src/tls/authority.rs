//! The cluster's certificate authority. Every controller holds its key.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::folder::{CA, CA_KEY};
use super::identity::{ADMITTED, CONTROLLER_NAME, agent_name};
use super::{Error, Folder, Identity, Key, PublicKey, Role};

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Result<Self, Error> {
        let Key(key) = Key::generate()?;
        let certificate = Self::params().self_signed(&key)?.pem();
        Ok(Self { certificate, issuer: Issuer::new(Self::params(), key) })
    }

    pub fn from_pem(certificate: String, key: &str) -> Result<Self, Error> {
        Ok(Self { certificate, issuer: Issuer::new(Self::params(), KeyPair::from_pem(key)?) })
    }

    pub fn open(folder: &Folder) -> Result<Self, Error> {
        Self::from_pem(folder.ca()?, &folder.text(CA_KEY)?)
    }

    pub fn save(&self, folder: &Folder) -> Result<(), Error> {
        folder.write(CA_KEY, self.key())?;
        folder.write(CA, &self.certificate)
    }

    /// In PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// In PEM.
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// A certificate, in PEM.
    pub fn certify(
        &self,
        identity: &Identity,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<String, Error> {
        let mut params = CertificateParams::new([match identity.role {
            Role::Controller => CONTROLLER_NAME.to_owned(),
            Role::Console | Role::Agent => agent_name(&identity.host),
        }])?;
        let name = &mut params.distinguished_name;
        *name = named(&identity.host);
        name.push(DnType::OrganizationalUnitName, identity.role.as_str());
        name.push(DnType::from_oid(ADMITTED), identity.admitted_ms.to_string());
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        // It is valid from long ago, so that a slow clock locks nobody out.
        params.not_before = SystemTime::UNIX_EPOCH.into();
        params.not_after = (SystemTime::now() + lifetime).into();
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    /// Gives a daemon on this machine a new key and its certificate, and a controller the CA's key too.
    pub fn issue(
        &self,
        identity: &Identity,
        lifetime: Duration,
        folder: &Folder,
    ) -> Result<(), Error> {
        if identity.role == Role::Controller {
            self.save(folder)?;
        }
        let key = Key::generate()?;
        folder.install(&self.certificate, &self.certify(identity, &key.public(), lifetime)?, &key)
    }

    /// It lasts as long as the log does, since signed heads are checked by it.
    fn params() -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name = named("Muster cluster CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = SystemTime::UNIX_EPOCH.into();
        params.not_after = rcgen::date_time_ymd(2200, 1, 1);
        params
    }
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}
