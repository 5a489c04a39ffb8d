//! Why a request of the REST API failed: its HTTP status, and Slurm's number and text for the cause.

use std::io;

use muster_client::console::Exit;
use muster_proto::v1::Refusal;
use muster_slurm::refusal::{self, Code};
use serde_json::Value as Json;

use crate::json::{self, Envelope, Topic, record};

/// Slurm's numbers for the causes that clients tell apart. Any other is -1.
const NUMBERS: &[(Code, i32)] = &[
    (Code::InvalidPartition, 2000),
    (Code::AccessDenied, 2002),
    (Code::InvalidNodeCount, 2006),
    (Code::NoSuchNodes, 2014),
    (Code::InvalidJobId, 2017),
    (Code::InvalidNodeName, 2018),
    (Code::AlreadyEnded, 2021),
    (Code::InvalidAccount, 2045),
    (Code::InvalidTimeLimit, 2051),
    (Code::InvalidReservation, 2053),
    (Code::InvalidQos, 2066),
    (Code::InvalidGres, 2072),
];

pub fn number(code: Code) -> i32 {
    NUMBERS.iter().find(|(it, _)| *it == code).map_or(-1, |(_, number)| *number)
}

#[derive(Debug)]
pub struct RestError {
    pub status: u16,
    envelope: Box<Envelope>,
    /// What the route's schema requires even of a failure.
    fields: Json,
}

impl RestError {
    fn new(status: u16, number: i32, error: &str, description: String) -> Self {
        let cause = record!("description" => description, "error_number" => number, "error" => error, "source" => "Muster");
        Self {
            status,
            envelope: Box::new(Envelope { errors: vec![cause], ..Envelope::default() }),
            fields: Json::Null,
        }
    }

    pub fn unauthenticated(description: impl Into<String>) -> Self {
        Self::new(401, 1007, "Protocol authentication error", description.into())
    }

    /// A request that is refused before it reaches the cluster.
    pub fn with_status(status: u16, description: impl Into<String>) -> Self {
        Self::new(status, 9000, "Query empty or not RFC7320 compliant", description.into())
    }

    pub fn invalid(description: impl Into<String>) -> Self {
        Self::with_status(400, description)
    }

    pub(super) fn absent(code: Code, name: &str, Topic(key, stamps): Topic) -> Self {
        let stamps = stamps.iter().map(|key| (*key, json::time(0)));
        let fields = stamps.chain([(key, Json::Array(Vec::new()))]).collect();
        Self {
            fields,
            ..Self::new(404, number(code), refusal::message(code), format!("{name} was not found"))
        }
    }

    pub(super) fn within(self, envelope: Envelope) -> Self {
        Self { envelope: Box::new(Envelope { errors: self.envelope.errors, ..envelope }), ..self }
    }

    pub fn body(self) -> String {
        self.envelope.document(self.fields)
    }
}

/// As in slurmrestd, a refusal by the scheduler has the status 500.
impl From<Refusal> for RestError {
    fn from(refused: Refusal) -> Self {
        let (code, message) = (refused.code(), &*refusal::cause(&refused));
        let number = Some(refused.slurm_error).filter(|it| *it != 0).unwrap_or(number(code));
        let lines = [refused.detail.trim_end().to_owned()]
            .into_iter()
            .chain(refused.advice)
            .filter(|line| !line.is_empty());
        let description =
            lines.reduce(|all, line| format!("{all}; {line}")).unwrap_or(message.into());
        Self::new(if code == Code::Busy { 429 } else { 500 }, number, message, description)
    }
}

impl From<Exit> for RestError {
    fn from(exit: Exit) -> Self {
        let text = exit.text("", true);
        let lines = text
            .lines()
            .map(|line| line.trim_start_matches(": ").trim_start_matches("error: ").trim());
        let description = Vec::from_iter(lines).join("; ");
        match exit.is_outage {
            true => Self::new(
                503,
                1800,
                "Unable to contact slurm controller (connect failure)",
                description,
            ),
            false => Self::invalid(description),
        }
    }
}

impl From<muster_client::Error> for RestError {
    fn from(error: muster_client::Error) -> Self {
        let error = Self::from(Exit::from(error));
        Self { status: error.status.max(500), ..error }
    }
}

impl From<io::Error> for RestError {
    fn from(error: io::Error) -> Self {
        Self::with_status(500, error.to_string())
    }
}
