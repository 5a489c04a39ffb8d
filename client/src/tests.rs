//! Tests of retries and errors, against a fake agent.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_proto::v1;
use muster_proto::v1::client_server::{self, ClientServer};
use tokio::runtime::Runtime;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::*;

/// An agent that has no leader for its first `outage` commands.
struct FakeAgent {
    outage: usize,
    commands: Arc<Mutex<Vec<v1::Command>>>,
}

#[tonic::async_trait]
impl client_server::Client for FakeAgent {
    type ReadStream = tokio_stream::Iter<std::array::IntoIter<Result<v1::Answer, Status>, 2>>;

    async fn execute(&self, request: Request<v1::Command>) -> Result<Response<v1::Reply>, Status> {
        let mut commands = self.commands.lock().unwrap();
        commands.push(request.into_inner());
        if commands.len() <= self.outage {
            return Err(Status::unavailable("no quorum, for a reason"));
        }
        Ok(Response::new(v1::Reply { result: Some(v1::reply::Result::Done(v1::Done {})) }))
    }

    async fn read(&self, _: Request<v1::Query>) -> Result<Response<Self::ReadStream>, Status> {
        let page = |now_ms, id| {
            Ok(v1::Answer {
                now_ms,
                jobs: vec![v1::JobView { id, ..Default::default() }],
                ..Default::default()
            })
        };
        Ok(Response::new(tokio_stream::iter([page(7, 1), page(0, 2)])))
    }

    async fn controllers(
        &self,
        _: Request<v1::ControllersRequest>,
    ) -> Result<Response<v1::ControllersReply>, Status> {
        Err(Status::internal("broken"))
    }

    type EventsStream = tokio_stream::Empty<Result<v1::EventPage, Status>>;

    async fn events(
        &self,
        _: Request<v1::EventsQuery>,
    ) -> Result<Response<Self::EventsStream>, Status> {
        Err(Status::unimplemented("no log"))
    }

    type VerifyStream = tokio_stream::Empty<Result<v1::Verification, Status>>;

    async fn verify(
        &self,
        _: Request<v1::VerifyRequest>,
    ) -> Result<Response<Self::VerifyStream>, Status> {
        Err(Status::unimplemented("no log"))
    }

    type AttachStream = tokio_stream::Empty<Result<v1::Frame, Status>>;

    async fn attach(
        &self,
        _: Request<tonic::Streaming<v1::Frame>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        Err(Status::unimplemented("no steps"))
    }

    async fn measure(&self, _: Request<v1::Target>) -> Result<Response<v1::LiveUsage>, Status> {
        Err(Status::unimplemented("no steps"))
    }

    async fn deliver(&self, _: Request<v1::FilePart>) -> Result<Response<v1::Delivered>, Status> {
        Err(Status::unimplemented("no steps"))
    }

    async fn own_address(
        &self,
        _: Request<v1::OwnAddressRequest>,
    ) -> Result<Response<v1::OwnAddressReply>, Status> {
        Err(Status::unimplemented("no nodes"))
    }

    async fn adopt(
        &self,
        _: Request<v1::AdoptRequest>,
    ) -> Result<Response<v1::AdoptReply>, Status> {
        Err(Status::unimplemented("no jobs"))
    }
}

/// A client and its fake agent, whose path is too long for a socket address. The agent serves until
/// this is dropped.
struct ServedClient {
    client: BlockingClient,
    commands: Arc<Mutex<Vec<v1::Command>>>,
    _server: (Runtime, tempfile::TempDir),
}

fn serve(outage: usize) -> ServedClient {
    let folder = tempfile::tempdir().unwrap();
    let runtime = Runtime::new().unwrap();
    let commands = Arc::default();
    let listener = runtime
        .block_on(async { tokio::net::UnixListener::bind(folder.path().join("s")) })
        .unwrap();
    let service = ClientServer::new(FakeAgent { outage, commands: Arc::clone(&commands) });
    runtime.spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, UnixListenerStream::new(listener)),
    );
    let long = folder.path().join("d".repeat(200));
    std::os::unix::fs::symlink(folder.path(), &long).unwrap();
    ServedClient {
        client: BlockingClient::at(long.join("s")).unwrap(),
        commands,
        _server: (runtime, folder),
    }
}

fn cancel() -> v1::command::Action {
    v1::command::Action::Cancel(v1::Cancel::default())
}

#[test]
fn a_command_keeps_its_id_over_retries_and_the_next_has_another() {
    let mut fixture = serve(2);
    for _ in 0..2 {
        fixture.client.execute(cancel()).unwrap();
    }
    let commands = fixture.commands.lock().unwrap();
    let repeats: Vec<_> =
        commands.iter().map(|command| command.request_id == commands[0].request_id).collect();
    assert_eq!(repeats, [true, true, true, false]);
}

#[test]
fn pages_are_merged() {
    let answer = serve(0).client.read(v1::query::Subject::Payload(1)).unwrap();
    assert_eq!((answer.now_ms, answer.jobs.iter().map(|job| job.id).collect()), (7, vec![1, 2]));
}

#[test]
fn a_failure_says_what_was_missing_and_what_became_of_the_request() {
    let mut fixture = serve(usize::MAX);
    assert!(
        matches!(fixture.client.controllers(), Err(Error::Rejected(cause)) if cause == "broken")
    );
    let error = fixture
        .client
        .with_retry_timeout(Duration::ZERO)
        .execute(cancel())
        .unwrap_err()
        .to_string();
    assert!(error.contains("for a reason") && error.ends_with("may have been taken"), "{error}");
    let empty = tempfile::tempdir().unwrap();
    let mut client =
        BlockingClient::at(empty.path().join("s")).unwrap().with_retry_timeout(Duration::ZERO);
    let error = client.execute(cancel()).unwrap_err().to_string();
    assert!(
        error.contains("cannot reach the agent") && error.ends_with("was not taken"),
        "{error}"
    );
}

#[test]
fn a_connection_that_breaks_counts_as_a_missing_agent() {
    let ServedClient { mut client, _server: (runtime, _folder), .. } = serve(0);
    client.execute(cancel()).unwrap();
    drop(runtime);
    let error = client.with_retry_timeout(Duration::ZERO).execute(cancel()).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Unavailable { outage: OutageCause::Agent(_), taken: Some(true), .. }
        ),
        "{error}"
    );
}
