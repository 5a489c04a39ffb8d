//! slurmrestd's API, apart from HTTP: who is calling, which route is meant, and its JSON answer.
//!
//! The server calls [`Bearer::check`] and then [`Bearer::serve`]. Every call to the cluster carries the
//! token, so the agent and the leader treat it as the user's own. Both functions block.

mod accounting;
mod cluster;
mod error;
mod fields;
mod jobs;
mod openapi;
mod routes;
mod submit;

use std::io;

use muster_client::BlockingClient;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, TokenCheck, reply};
use muster_slurm::refusal::Code;
use serde_json::Value as Json;

pub use self::error::RestError;
use crate::json::{Envelope, Topic, record};

pub struct RestRequest {
    pub method: String,
    /// The segments of the path, decoded.
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// Where the body of a successful answer goes, piece by piece.
pub type BodyWriter<'a> = &'a mut dyn FnMut(&str) -> io::Result<()>;

/// A caller whose token the cluster has accepted.
pub struct Bearer {
    token: TokenCheck,
    envelope: Envelope,
}

impl Bearer {
    /// `source` is the caller's address.
    pub fn check(token: TokenCheck, source: String) -> Result<Self, RestError> {
        let answer = BlockingClient::connect()?.read(Subject::CheckToken(token.clone()))?;
        match answer.refused {
            Some(refused) if refused.code() == Code::Busy => return Err(refused.into()),
            Some(refused) => return Err(RestError::unauthenticated(refused.detail)),
            None => {}
        }
        let client = crate::host::users::uid(&answer.token_user)
            .and_then(|uid| muster_os::nss::look_up_user(uid).ok()?);
        let unknown =
            || RestError::unauthenticated(format!("this host has no user {}", answer.token_user));
        let client = client.ok_or_else(unknown)?;
        let envelope = Envelope {
            cluster: answer.cluster_name,
            now_ms: answer.now_ms,
            client,
            source,
            ..Envelope::default()
        };
        Ok(Self { token, envelope })
    }

    /// Nothing has been written if the request is refused.
    pub fn serve(self, request: &RestRequest, write: BodyWriter) -> Result<(), RestError> {
        let Self { token, envelope } = self;
        // A `Bearer` keeps no client, since async code may drop it and must not drop a runtime.
        let client = match BlockingClient::connect() {
            Ok(client) => client.with_token(token),
            Err(error) => return Err(RestError::from(error).within(envelope)),
        };
        let mut call = RestCall { request, name: "", client, envelope, write };
        routes::dispatch(&mut call).map_err(|error| error.within(call.envelope))
    }
}

/// One request while it is being answered.
struct RestCall<'a> {
    request: &'a RestRequest,
    /// The last segment of the path, in a route for one job, node or the like. Otherwise empty.
    name: &'a str,
    /// Carries the caller's token.
    client: BlockingClient,
    envelope: Envelope,
    write: BodyWriter<'a>,
}

impl<'a> RestCall<'a> {
    fn client(&self) -> BlockingClient {
        self.client.clone()
    }

    fn read(&self, subject: Subject) -> Result<Answer, RestError> {
        let mut answer = self.client().read(subject)?;
        answer.refused.take().map_or(Ok(answer), |refused| Err(refused.into()))
    }

    fn execute(&self, action: Action) -> Result<reply::Result, RestError> {
        match self.client().execute(action)? {
            reply::Result::Refused(refused) => Err(refused.into()),
            done => Ok(done),
        }
    }

    fn body(&self) -> Result<Json, RestError> {
        let body: Json = serde_json::from_slice(&self.request.body)
            .map_err(|error| RestError::invalid(format!("the body is not JSON: {error}")))?;
        if body.is_object() {
            Ok(body)
        } else {
            Err(RestError::invalid("the body is not a JSON object"))
        }
    }

    /// The values of a query parameter, which may be repeated or be a list.
    fn parameter(&self, name: &str) -> Vec<&'a str> {
        let given = self.request.query.iter().filter(|(key, _)| key == name);
        given.flat_map(|(_, list)| list.split(',')).filter(|value| !value.is_empty()).collect()
    }

    fn is_set(&self, switch: &str) -> bool {
        self.request.query.iter().any(|(key, value)| {
            key == switch && !["false", "0", "no"].contains(&&*value.to_lowercase())
        })
    }

    fn is_named(&self, name: &str) -> bool {
        self.name.is_empty() || self.name == name
    }

    fn warn(&mut self, description: impl Into<String>) {
        self.envelope
            .warnings
            .push(record!("description" => description.into(), "source" => "Muster"));
    }

    fn list(
        &mut self,
        topic: Topic,
        records: impl IntoIterator<Item = Json>,
    ) -> Result<(), RestError> {
        Ok(self.envelope.write_list(&mut self.write, topic, records)?)
    }

    /// Like [`Self::list`], but it is an error if the path names something and nothing is found.
    fn found(
        &mut self,
        topic: Topic,
        absent: Code,
        records: impl IntoIterator<Item = Json>,
    ) -> Result<(), RestError> {
        let mut records = records.into_iter().peekable();
        if records.peek().is_none() && !self.name.is_empty() {
            return Err(RestError::absent(absent, self.name, topic));
        }
        self.list(topic, records)
    }

    fn document(&mut self, fields: Json) -> Result<(), RestError> {
        Ok((self.write)(&self.envelope.document(fields))?)
    }
}
