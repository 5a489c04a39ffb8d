//! Whom a certificate names: the host is its common name, and the role its organisational unit.

use x509_parser::prelude::{FromDer, X509Certificate};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Controller,
    /// A compute or login host.
    Agent,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Agent => "agent",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub host: String,
    pub role: Role,
}

impl Identity {
    /// The host at the other end of a request's connection, whose certificate TLS has verified.
    pub fn of_peer<T>(request: &tonic::Request<T>) -> Option<Self> {
        Self::from_der(request.peer_certs()?.first()?)
    }

    pub(super) fn from_der(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let subject = certificate.subject();
        let unit = subject.iter_organizational_unit().next()?.as_str().ok()?;
        Some(Self {
            host: subject.iter_common_name().next()?.as_str().ok()?.to_owned(),
            role: [Role::Controller, Role::Agent].into_iter().find(|role| role.as_str() == unit)?,
        })
    }
}

/// The name that every controller's certificate, and no other, is valid for as a server. Dialling it
/// in place of an address lets controllers move without new certificates.
pub(super) const CONTROLLER_NAME: &str = "controller.muster.invalid";

/// The name that one agent's certificate is valid for as a server. The host's name is in hexadecimal,
/// since DNS names ignore letter case and forbid some characters.
pub(super) fn agent_name(host: &str) -> String {
    let label = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let labels = Vec::from_iter(host.as_bytes().chunks(31).map(label));
    format!("{}.agent.muster.invalid", labels.join("."))
}
