//! A login host that speaks for a thousand users, straight to the leader.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use futures_util::future::try_join_all;
use muster_agent::link::{CallPace, ControllerLink, ControllerStub};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, Command, Diagnostics, DiagnosticsQuery, JobFilter, JobView, NodeView,
    Query, QueueQuery, RelayedCommand, RelayedQuery, User, reply,
};
use prost::Message;
use tonic::Code;

use crate::workload;

pub struct LoginHost {
    pub link: Arc<ControllerLink>,
    nodes: u32,
    rng: RefCell<Rng>,
    pub submitted: Cell<u64>,
}

impl LoginHost {
    pub fn new(link: Arc<ControllerLink>, nodes: u32) -> Self {
        Self { link, nodes, rng: Rng::with_seed(1).into(), submitted: Cell::new(0) }
    }

    /// Submits one job, and returns how long that took.
    pub async fn submit(&self) -> Result<Duration> {
        let began = Instant::now();
        let (user, submit) = workload::job(&mut self.rng.borrow_mut(), self.nodes);
        self.execute(user, Action::Submit(submit)).await?;
        self.submitted.update(|count| count + 1);
        Ok(began.elapsed())
    }

    pub async fn add_accounts(&self) -> Result<()> {
        let answer = self.read(User::default(), Subject::Directory(<_>::default())).await?;
        let revision = answer.directory.unwrap_or_default().revision;
        self.execute(User::default(), workload::accounts(self.nodes, revision)).await.map(drop)
    }

    /// Repeats the command until it is answered, as `sbatch` does.
    pub async fn execute(&self, user: User, action: Action) -> Result<reply::Result> {
        let request_id = fastrand::u128(..).to_le_bytes().to_vec().into();
        let command = Command { request_id, action: Some(action) }.encode_to_vec().into();
        let command = &RelayedCommand { user: Some(user), command };
        loop {
            let send = async |mut leader: ControllerStub| leader.execute(command.clone()).await;
            match self.link.call(CallPace::Prompt, send).await.map(|it| it.1.into_inner().result) {
                Err(status) if status.code() == Code::Unavailable => {}
                failed @ (Err(_) | Ok(None | Some(reply::Result::Refused(_)))) => {
                    bail!("a command is not taken: {failed:?}")
                }
                Ok(Some(result)) => return Ok(result),
            }
        }
    }

    /// Keeps `width` submissions in flight for as long as `goes_on`.
    pub async fn flood(&self, width: usize, goes_on: impl AsyncFn() -> bool) -> Result<()> {
        let one = async |_| {
            while goes_on().await {
                self.submit().await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..width).map(one)).await.map(drop)
    }

    /// One submission at a time, a hundred a second at most.
    pub async fn trickle(&self, span: Duration) -> Result<Vec<Duration>> {
        let began = Instant::now();
        let mut times = Vec::new();
        while began.elapsed() < span {
            times.push(self.submit().await?);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(times)
    }

    async fn read(&self, user: User, subject: Subject) -> Result<Answer> {
        let query = Some(Query { subject: Some(subject), at: None });
        let query = &RelayedQuery { user: Some(user), query };
        let ask = async |mut leader: ControllerStub| {
            let mut pages = leader.read(query.clone()).await?.into_inner();
            let mut all = Vec::new();
            while let Some(page) = pages.message().await? {
                all.extend(page.encode_to_vec());
            }
            Ok(all)
        };
        loop {
            match self.link.call(CallPace::Prompt, ask).await {
                Err(status) if status.code() == Code::Unavailable => {}
                answered => return Ok(Answer::decode(&answered?.1[..])?),
            }
        }
    }

    /// Sends the query of `squeue --me`.
    pub async fn squeue(&self, index: u32) -> Result<()> {
        let user = workload::user(index);
        let filter = Some(JobFilter { uids: vec![user.uid], ..JobFilter::default() });
        self.read(user, Subject::Queue(QueueQuery { filter, brief: true, ..<_>::default() }))
            .await
            .map(drop)
    }

    pub async fn job(&self, id: u64) -> Result<JobView> {
        let filter = Some(JobFilter { ids: vec![id], ..JobFilter::default() });
        let query = Subject::Queue(QueueQuery { filter, ..<_>::default() });
        self.read(User::default(), query).await?.jobs.pop().context("a job has gone")
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        Ok(self.read(User::default(), Subject::Cluster(ClusterQuery::default())).await?.nodes)
    }

    pub async fn diagnostics(&self) -> Result<Diagnostics> {
        let answer = self.read(User::default(), Subject::Diagnostics(DiagnosticsQuery::default()));
        Ok(answer.await?.diagnostics.unwrap_or_default())
    }
}
