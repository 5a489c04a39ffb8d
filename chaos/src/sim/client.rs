//! A user's command: it asks the agent of one host, and retries as the real client does.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use muster_controller::Unavailable;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Caller, Command, Moment, Query, QueueQuery, StartStep, Submit, reply,
};
use tokio::time::{Instant, sleep, timeout};

use super::link::call_leader;
use super::server::Controller;
use super::site::user;
use super::{NODES, Sim, lock, named};
use crate::check::checker::CommandPurpose;
use crate::check::reads::{PendingQuery, check_repeated_query};

const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_TRY: Duration = Duration::from_secs(15);
const RECALL_ONE_IN: u32 = 60;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

fn caller(uid: u32, node: usize) -> Caller {
    Caller { user: Some(user(uid)), host: NODES[node].to_owned(), console: true }
}

impl Sim {
    /// Returns `None` if the client gave up, in which case the command may or may not have been
    /// applied.
    pub async fn execute(self: &Arc<Self>, uid: u32, action: Action) -> Option<reply::Result> {
        self.send(uid, self.command(action)).await
    }

    /// Gives an action a request id, and tells the checker its payloads.
    pub(super) fn command(&self, mut action: Action) -> Command {
        let request_id = Bytes::from(self.rng().u128(..).to_be_bytes().to_vec());
        let name = format!("{request_id:x}");
        match &mut action {
            Action::Submit(Submit { payload: Some(payload), .. }) => {
                self.checker().submitting(name, payload.clone())
            }
            Action::StartStep(step) => self.name_step(step, name),
            _ => {}
        }
        Command { request_id, action: Some(action) }
    }

    /// Names a step and each of its components, and tells the checker their payloads.
    fn name_step(&self, step: &mut StartStep, name: String) {
        for (offset, component) in (1..).zip(&mut step.components) {
            self.name_step(component, format!("{name}+{offset}"));
        }
        if let StartStep { spec: Some(spec), payload: Some(payload), .. } = step {
            spec.name.clone_from(&name);
            self.checker().submitting(name, payload.clone())
        }
    }

    /// Like `execute`, with a request id that the caller has chosen.
    pub async fn send(self: &Arc<Self>, uid: u32, command: Command) -> Option<reply::Result> {
        let asked = CommandPurpose::of(command.action.as_ref());
        let node = self.some_host();
        let request_id = command.request_id.clone();
        let command = Bytes::from(prost::Message::encode_to_vec(&command));
        let send = move |leader: Arc<Controller>| async move {
            leader.execute_relayed(caller(uid, node), command).await
        };
        let reply = self.ask(node, send).await?;
        self.judge(self.checker().told(uid, &request_id, asked, &reply));
        let result = reply.result?;
        let words = match &result {
            reply::Result::Refused(refusal) => format!("{:?}", refusal.code()),
            reply::Result::Submitted(submitted) => format!("job {}", submitted.job),
            reply::Result::JobsChanged(changed) => format!("{} jobs changed", changed.count),
            reply::Result::Step(step) => format!("step {step}"),
            reply::Result::Reserved(name) => name.clone(),
            reply::Result::Undoing(rest) => format!("{} steps are left", rest.steps),
            reply::Result::Erasure(erasure) => format!("{} erased", erasure.erased),
            reply::Result::Imported(imported) => format!("{} imported", imported.added),
            reply::Result::Done(_) | reply::Result::Invited(_) => "done".to_owned(),
        };
        self.note(&user(uid).name, format!("is told: {words}"));
        Some(result)
    }

    /// Submits a job, and at once looks for it from any host.
    pub async fn submit(self: &Arc<Self>, uid: u32, job: Submit) -> Option<u64> {
        let reply::Result::Submitted(submitted) = self.execute(uid, Action::Submit(job)).await?
        else {
            return None;
        };
        let query =
            QueueQuery { filter: named([submitted.job]), recently_ended: true, ..<_>::default() };
        self.read(uid, Subject::Queue(query)).await;
        Some(submitted.job)
    }

    pub async fn read(self: &Arc<Self>, uid: u32, subject: Subject) -> Option<Answer> {
        let question = PendingQuery::new(&self.checker(), uid, subject.clone());
        let answer = self.query(uid, Query { subject: Some(subject.clone()), at: None }).await?;
        self.judge(question.judge(&self.checker(), &answer));
        self.judge(answer.statement.iter().try_for_each(|it| self.checker().stated(it)));
        self.count("seen: answers checked", 1);
        let is_of_the_log = matches!(
            subject,
            Subject::Queue(_) | Subject::History(_) | Subject::Directory(_) | Subject::Usage(_)
        );
        if is_of_the_log && answer.refused.is_none() && self.rng().u32(..RECALL_ONE_IN) == 0 {
            lock(&self.memories).push((uid, subject, answer.clone()));
        }
        Some(answer)
    }

    /// Repeats the saved queries as of their original moments, and checks that the answers are the
    /// same.
    pub(super) async fn recollect(self: &Arc<Self>) {
        let memories = std::mem::take(&mut *lock(&self.memories));
        for (uid, subject, then) in memories {
            let at = Some(Moment { index: Some(then.index), time_ms: Some(then.now_ms) });
            let again = self.query(uid, Query { subject: Some(subject), at }).await;
            self.judge(check_repeated_query(&self.checker(), &then, &again.unwrap_or_default()));
            self.count("seen: past answers checked", 1);
        }
    }

    /// A user whose host has gone meanwhile, as by power saving, asks once more from another.
    async fn query(self: &Arc<Self>, uid: u32, query: Query) -> Option<Answer> {
        let node = self.some_host();
        let answer = self.query_from(node, uid, query.clone()).await;
        if answer.is_some() || lock(&self.machines[node]).agent.is_some() {
            return answer;
        }
        self.query_from(self.some_host(), uid, query).await
    }

    async fn query_from(self: &Arc<Self>, node: usize, uid: u32, query: Query) -> Option<Answer> {
        let send = move |leader: Arc<Controller>| async move {
            let caller = caller(uid, node);
            let mut pages = leader.read(caller, query).await?;
            let mut answer = Answer::default();
            while let Some(page) = pages.next().await {
                muster_proto::pages::merge(&mut answer, page?);
            }
            Ok(answer)
        };
        self.ask(node, send).await
    }

    /// Users prefer a host whose agent runs.
    pub(super) fn some_host(&self) -> usize {
        let up = (0..NODES.len()).filter(|&node| lock(&self.machines[node]).agent.is_some());
        self.rng().choice(up.collect::<Vec<_>>()).unwrap_or(0)
    }

    pub(super) async fn ask<T, F>(
        &self,
        node: usize,
        send: impl FnOnce(Arc<Controller>) -> F + Clone + Send + 'static,
    ) -> Option<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Unavailable>> + Send + 'static,
    {
        let deadline = Instant::now() + PATIENCE;
        let mut pause = FIRST_PAUSE;
        while Instant::now() < deadline {
            let relay = |agent: &super::machine::Agent| {
                agent.host.spawn(call_leader(agent.link.clone(), send.clone()))
            };
            let relayed = lock(&self.machines[node]).agent.as_ref().map(relay);
            if let Some(relayed) = relayed
                && let Ok(Ok(Some(answer))) = timeout(LONGEST_TRY, relayed).await
            {
                return Some(answer);
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        self.count("seen: clients that gave up", 1);
        None
    }
}
