//! The cluster's certificate authority. Every controller holds its key.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::folder::{CA, CA_KEY};
use super::identity::{ADMITTED, CONTROLLER_NAME, agent_name};
use super::{Error, Identity, PrivateKey, PublicKey, Role, TlsFolder};

/// Issues the certificates of the cluster's hosts.
pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Result<Self, Error> {
        let PrivateKey(key) = PrivateKey::generate()?;
        let certificate = Self::params().self_signed(&key)?.pem();
        Ok(Self { certificate, issuer: Issuer::new(Self::params(), key) })
    }

    pub fn from_pem(certificate: String, key: &str) -> Result<Self, Error> {
        Ok(Self { certificate, issuer: Issuer::new(Self::params(), KeyPair::from_pem(key)?) })
    }

    pub fn open(folder: &TlsFolder) -> Result<Self, Error> {
        Self::from_pem(folder.ca()?, &folder.text(CA_KEY)?)
    }

    pub fn save(&self, folder: &TlsFolder) -> Result<(), Error> {
        folder.write(CA_KEY, self.key())?;
        folder.write(CA, &self.certificate)
    }

    /// The text is in PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// The text is in PEM.
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// Issues a certificate for `key`, in PEM.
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
        // The certificate is valid from 1970, so that a slow clock locks nobody out.
        params.not_before = SystemTime::UNIX_EPOCH.into();
        params.not_after = (SystemTime::now() + lifetime).into();
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    /// Writes a new key and its certificate into the folder of a daemon on this machine. A
    /// controller also gets the CA's key.
    pub fn issue(
        &self,
        identity: &Identity,
        lifetime: Duration,
        folder: &TlsFolder,
    ) -> Result<(), Error> {
        if identity.role == Role::Controller {
            self.save(folder)?;
        }
        let key = PrivateKey::generate()?;
        folder.install(&self.certificate, &self.certify(identity, &key.public(), lifetime)?, &key)
    }

    /// The CA's certificate must last as long as the log, because signed heads are checked against
    /// it.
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
