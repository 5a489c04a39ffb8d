//! A running daemon's key and certificate. Each new connection uses the latest certificate, so a
//! renewal needs no restart and breaks no connection.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use tokio_rustls::rustls::client::ResolvesClientCert;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{RootCertStore, SignatureScheme};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::folder::{CA, HOST};
use super::{Error, Identity, PrivateKey, TlsFolder, provider};
use crate::v1::Revocations;

/// A daemon's TLS identity. [`load`](Self::load) reads it from a folder, `dial` and `serve` use it,
/// and [`renew`](Self::renew) replaces its certificate. Clones share their state.
#[derive(Clone)]
pub struct Credentials(pub(super) Arc<SharedCredentials>);

#[derive(Debug)]
pub(super) struct SharedCredentials {
    folder: TlsFolder,
    identity: Identity,
    ca: String,
    pub roots: Arc<RootCertStore>,
    current: RwLock<HostCertificate>,
    revocations: RwLock<Revocations>,
}

#[derive(Debug)]
struct HostCertificate {
    certified: Arc<CertifiedKey>,
    expires_ms: i64,
}

impl HostCertificate {
    fn from_pem(text: &str) -> Result<(Identity, Self), Box<dyn std::error::Error>> {
        let der = CertificateDer::from_pem_slice(text.as_bytes())?;
        let (_, certificate) = X509Certificate::from_der(&der)?;
        let identity = Identity::of(&certificate).ok_or("it names no host and role")?;
        let expires_ms = certificate.validity().not_after.timestamp() * 1000;
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes())?;
        let certified = Arc::new(CertifiedKey::from_der(vec![der], key, &provider())?);
        Ok((identity, Self { certified, expires_ms }))
    }
}

impl Credentials {
    pub fn load(folder: &TlsFolder) -> Result<Self, Error> {
        let (identity, current) = HostCertificate::from_pem(&folder.text(HOST)?)
            .map_err(|cause| folder.unsound(HOST, cause))?;
        let ca = folder.ca()?;
        let der = CertificateDer::from_pem_slice(ca.as_bytes());
        Ok(Self(Arc::new(SharedCredentials {
            roots: roots(der.map_err(|cause| folder.unsound(CA, cause))?)?,
            folder: folder.clone(),
            identity,
            ca,
            current: current.into(),
            revocations: folder.revocations().into(),
        })))
    }

    pub fn folder(&self) -> &TlsFolder {
        &self.0.folder
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// The CA's certificate, in PEM.
    pub fn ca(&self) -> &str {
        &self.0.ca
    }

    pub fn expires_ms(&self) -> i64 {
        read(&self.0.current).expires_ms
    }

    /// Whether to renew the certificate: a third of `lifetime` has passed, or the certificate would
    /// outlive a new one by a third of `lifetime`.
    pub fn is_due(&self, now_ms: i64, lifetime: Duration) -> bool {
        let lifetime_ms = lifetime.as_millis() as i64;
        (self.expires_ms() - now_ms - lifetime_ms).abs() > lifetime_ms / 3
    }

    /// Stores a new key and its certificate, and then uses them. This blocks.
    pub fn renew(&self, certificate: &str, key: &PrivateKey) -> Result<(), Error> {
        let text = certificate.to_owned() + &key.pem();
        let folder = self.folder();
        let (_, current) =
            HostCertificate::from_pem(&text).map_err(|cause| folder.unsound(HOST, cause))?;
        // The host may have joined again while this daemon ran. A renewal of the old identity must
        // not replace the new certificate.
        if Self::load(folder).is_ok_and(|stored| stored.identity() != self.identity()) {
            return Err(folder.unsound(HOST, "the host has joined again; restart this daemon"));
        }
        folder.write(HOST, text)?;
        *self.0.current.write().unwrap_or_else(PoisonError::into_inner) = current;
        Ok(())
    }

    pub fn revocations(&self) -> RwLockReadGuard<'_, Revocations> {
        read(&self.0.revocations)
    }

    /// Takes a whole list, or changes to the list. Changes to any other revision are dropped.
    pub fn set_revocations(&self, news: Revocations) {
        let mut known = self.0.revocations.write().unwrap_or_else(PoisonError::into_inner);
        match news.since {
            None => *known = news,
            Some(since) if since == known.revision => {
                known.revision = news.revision;
                known.through_ms.extend(news.through_ms);
            }
            Some(_) => {}
        }
    }
}

impl SharedCredentials {
    pub fn certified(&self) -> Arc<CertifiedKey> {
        read(&self.current).certified.clone()
    }
}

impl ResolvesServerCert for SharedCredentials {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.certified())
    }
}

impl ResolvesClientCert for SharedCredentials {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.certified())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

pub(super) fn roots(ca: CertificateDer) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca)?;
    Ok(roots.into())
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}
