//! Puts each new job, and each job that is updated, held or released, to `job_submit.lua`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use muster_core::decide::{JobMatcher, JobVerdict};
use muster_core::facts::Job;
use muster_core::policy::access::{Permission, permit};
use muster_core::state::State;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::lua_answer::Failure;
use muster_proto::v1::lua_call::Request;
use muster_proto::v1::{
    Hold, JobChange, JobFilter, JobSpec, LuaAnswer, LuaCall, LuaSubmission, LuaUpdate, Payload,
    Refusal, Submit, User,
};
use muster_slurm::config::LUA_FILE_NAME;
use muster_slurm::limits::COMPONENTS;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Uid};
use tokio::time::Instant;
use tracing::warn;

use super::defaults;
use super::filter_report::{FilterReport, failure, user_lines};
use crate::controller::Controller;
use crate::platform::Platform;

/// One command has the script judge at most so many jobs, and begins no call after this time. The
/// client sends another command for the rest.
const JOBS_PER_PAGE: usize = 256;
const PAGE_TIME: Duration = Duration::from_secs(1);

impl<P: Platform> Controller<P> {
    pub(super) async fn lua_submit(
        &self,
        user: &User,
        submit: &mut Submit,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        let state = self.replica.state();
        let Submit { spec: Some(first), payload: Some(payload), components, program, .. } = submit
        else {
            return Ok(());
        };
        let is_heterogeneous = !components.is_empty();
        let words = words(first, payload, program);
        let mut jobs = Vec::from_iter([first].into_iter().chain(components));
        let verdicts = &mut report.verdicts;
        verdicts.grants_priority = jobs.iter().all(|job| job.nice >= 0 && job.priority() == 0);
        verdicts.grants_admin_comment = jobs.iter().all(|job| job.admin_comment.is_empty());

        for (job, offset) in jobs.iter_mut().take(COMPONENTS).zip(0..) {
            let mut submission = LuaSubmission {
                words: words.clone(),
                component: is_heterogeneous.then_some(offset),
                ..LuaSubmission::default()
            };
            if offset == 0 {
                submission.script = payload.script.clone();
                submission.environment =
                    payload.environment.iter().flat_map(|it| it.variables.clone()).collect();
            }
            let prefix = submission.component.map(|it| format!("{it}: ")).unwrap_or_default();
            let call = lua_call(&state, user, user, job, Request::Submission(submission));
            let answer = self.ask_lua(&state, user, call, &prefix).await?;
            report.verdicts.message += &answer.message;
            report.amendments.extend(answer.amendments);
            **job = answer.spec.ok_or_else(|| failure(LUA_FILE_NAME, "it returned no job"))?;
            amend_payload(payload, answer.script, answer.environment);
        }
        Ok(())
    }

    /// Has the script judge a page of the live jobs that `picked` selects above the id `after`.
    pub(super) async fn lua_modify(
        &self,
        user: &User,
        (picked, after): (&Option<JobFilter>, u64),
        request: LuaUpdate,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        let state = self.replica.state();
        let (snapshot, picked) = (state.clone(), picked.clone());
        let find = move || {
            let picked = JobMatcher::new(picked)?;
            let jobs = picked.candidates(&snapshot, JobId(after));
            let live = jobs.filter(|job| job.end().is_none() && picked.matches(job));
            Ok::<_, Refusal>(Vec::from_iter(live.take(JOBS_PER_PAGE).cloned()))
        };
        let found = self.recalls.admit(Uid(user.uid))?.run_blocking::<P, _>(find).await;
        let jobs = found.map_err(|error| self.refusal(error).unwrap_or_else(|_| busy()))??;

        let began = Instant::now();
        let mut verdicts = BTreeMap::new();
        for job in jobs.iter().take_while(|_| began.elapsed() < PAGE_TIME) {
            let verdict = match permit(&state, user, Permission::ChangeJob, Some(job)) {
                Ok(()) => self.judge(&state, user, job, &request, report).await,
                Err(denied) => JobVerdict { refused: Some(denied.code()), ..JobVerdict::default() },
            };
            verdicts.insert(job.id(), JobVerdict { spec: job.spec.clone(), ..verdict });
        }
        report.verdicts.jobs = Some(verdicts);
        Ok(())
    }

    async fn judge(
        &self,
        state: &State,
        user: &User,
        job: &Job,
        request: &LuaUpdate,
        report: &mut FilterReport,
    ) -> JobVerdict {
        // Only the caller's groups are known here.
        let owner = if job.owner.uid == user.uid { user } else { &job.owner };
        let request = Request::Update(update_of(job, request.clone()));
        let mut spec = job.whole_spec();
        if self.restore_texts(&mut spec).await.is_err() {
            return JobVerdict { refused: Some(Code::Busy), ..JobVerdict::default() };
        }
        let call = lua_call(state, user, owner, &spec, request);
        let fields =
            |changes: Vec<JobChange>| changes.into_iter().filter_map(|it| it.field).collect();
        match self.ask_lua(state, user, call, "").await {
            Ok(LuaAnswer { message, amendments, dropped, added, .. }) => {
                for amendment in amendments {
                    if !report.amendments.contains(&amendment) {
                        report.amendments.push(amendment);
                    }
                }
                let (dropped, added) = (fields(dropped), fields(added));
                JobVerdict { message, dropped, added, ..JobVerdict::default() }
            }
            Err(refusal) => JobVerdict {
                refused: Some(refusal.code()),
                slurm_error: refusal.slurm_error,
                message: refusal.detail,
                ..JobVerdict::default()
            },
        }
    }

    /// Returns the answer if the script admits the request. Each line of its message begins with
    /// `prefix`.
    async fn ask_lua(
        &self,
        state: &State,
        user: &User,
        call: LuaCall,
        prefix: &str,
    ) -> Result<LuaAnswer, Refusal> {
        let answered = self.in_filter_turn(user, self.call_lua(state, &call)).await?;
        let mut answer = answered.map_err(|cause| failure(LUA_FILE_NAME, cause))?;
        answer.message = user_lines(&answer.message, prefix);
        let mut refusal = match answer.failure.take() {
            None if answer.status == 0 => return Ok(answer),
            None => Refusal { slurm_error: answer.status, ..refuse_with(Code::Filtered, "") },
            Some(Failure::Unsupported(what)) => {
                failure(LUA_FILE_NAME, format_args!("it sets {what}, which is not supported"))
            }
            Some(Failure::LuaError(error))
                if permit(state, user, Permission::Audit, None).is_ok() =>
            {
                failure(LUA_FILE_NAME, error)
            }
            // The error may quote the script, or what the script has read.
            Some(Failure::LuaError(error)) => {
                warn!("{LUA_FILE_NAME}: {}", error.escape_debug());
                let detail =
                    format!("{LUA_FILE_NAME}: it raised an error, which the leader has logged");
                refuse_with(Code::FilterFailed, detail)
            }
        };
        refusal.detail.insert_str(0, &answer.message);
        Err(refusal)
    }
}

fn busy() -> Refusal {
    refuse_with(Code::Busy, "")
}

/// `argv`. A script from standard input or `--wrap` has none.
fn words(job: &JobSpec, payload: &Payload, program: &[Bytes]) -> Vec<Bytes> {
    if job.kind() != Kind::Batch || job.command.is_empty() {
        return program.to_vec();
    }
    let arguments = payload.invocation.iter().flat_map(|invocation| &invocation.arguments);
    [&job.command].into_iter().chain(arguments).cloned().collect()
}

fn lua_call(
    state: &State,
    caller: &User,
    owner: &User,
    job: &JobSpec,
    request: Request,
) -> LuaCall {
    let directory = state.directory();
    let association = defaults::association(state, owner, job);
    let allowed_qos = association.into_iter().flat_map(|it| directory.allowed_qos(it));
    LuaCall {
        caller_uid: caller.uid,
        owner: Some(owner.clone()),
        partitions: defaults::partitions(state, owner).map(|it| it.name.clone()).collect(),
        default_account: defaults::default_account(state, owner).into(),
        default_qos: association.and_then(|it| directory.default_qos(it)).unwrap_or("").into(),
        allowed_qos: allowed_qos.map(String::from).collect(),
        association_comment: association.map(|it| it.comment.clone()).unwrap_or_default(),
        qos_priorities: directory
            .qos
            .values()
            .map(|qos| (qos.name.clone(), qos.priority))
            .collect(),
        spec: Some(job.clone()),
        request: Some(request),
    }
}

fn update_of(job: &Job, request: LuaUpdate) -> LuaUpdate {
    LuaUpdate {
        job: job.id().0,
        state: job.state().into(),
        is_held: job.hold != Hold::None,
        array: job.part.as_ref().map_or(0, |part| part.array.0),
        task: job.part.as_ref().and_then(|part| part.tasks.only()),
        attempt: job.restarts(),
        submit_ms: job.submitted.0,
        start_ms: job.run().map_or(0, |run| run.started.0),
        nodes: hostlist::fold(job.run().into_iter().flat_map(|run| run.nodes())),
        ..request
    }
}

fn amend_payload(payload: &mut Payload, script: Option<Bytes>, set_variables: Vec<Bytes>) {
    if let Some(script) = script {
        payload.script = script;
    }
    fn name(variable: &Bytes) -> &[u8] {
        variable.split(|byte| *byte == b'=').next().unwrap_or_default()
    }
    if let Some(environment) = &mut payload.environment {
        let set = BTreeMap::from_iter(set_variables.iter().map(|it| (name(it), it.clone())));
        environment.variables.retain(|variable| !set.contains_key(name(variable)));
        environment.variables.extend(set.into_values());
    }
}
