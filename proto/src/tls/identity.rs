//! The identity in a certificate. The subject's common name is the host, its organisational unit is
//! the role, and its serial number is the time of admission.

use tonic::{Request, Status};
use x509_parser::oid_registry::Oid;
use x509_parser::prelude::X509Certificate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Controller,
    /// The agent of a host from which the cluster may be administered.
    Console,
    /// The agent of any other compute or login host.
    Agent,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Controller, Self::Console, Self::Agent];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Console => "console",
            Self::Agent => "agent",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub host: String,
    pub role: Role,
    /// When the host joined. A renewal keeps this time, so one revocation covers every certificate
    /// that the host has had.
    pub admitted_ms: i64,
}

impl Identity {
    /// The identity of a host that was part of the cluster from its founding.
    pub fn founder(host: impl Into<String>, role: Role) -> Self {
        Self { host: host.into(), role, admitted_ms: 0 }
    }

    /// The host that sent a request, as `Credentials::serve` recorded it.
    pub fn of_caller<T>(request: &Request<T>) -> Result<Self, Status> {
        let identity = request.extensions().get().cloned();
        identity.ok_or_else(|| Status::permission_denied("the caller has no certificate"))
    }

    pub(super) fn of(certificate: &X509Certificate) -> Option<Self> {
        let subject = certificate.subject();
        let unit = subject.iter_organizational_unit().next()?.as_str().ok()?;
        let admitted = Oid::from(ADMITTED).ok()?;
        Some(Self {
            host: subject.iter_common_name().next()?.as_str().ok()?.to_owned(),
            role: Role::ALL.into_iter().find(|role| role.as_str() == unit)?,
            admitted_ms: subject.iter_by_oid(&admitted).next()?.as_str().ok()?.parse().ok()?,
        })
    }
}

/// The OID of a subject's `serialNumber`, which holds the time of admission.
pub(super) const ADMITTED: &[u64] = &[2, 5, 4, 5];

/// The server name that every controller's certificate has, and no other certificate. Clients
/// verify this name in place of an address, so controllers can move without new certificates.
pub(super) const CONTROLLER_NAME: &str = "controller.muster.invalid";

/// The server name in one agent's certificate. The host's name is in hexadecimal, because DNS names
/// ignore letter case and forbid some characters.
pub(super) fn agent_name(host: &str) -> String {
    let label = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let labels = Vec::from_iter(host.as_bytes().chunks(31).map(label));
    format!("{}.agent.muster.invalid", labels.join("."))
}
