//! The routes that read, change and cancel the jobs in the queue.

use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{
    Answer, Cancel, ClusterQuery, Hold, JobChange, JobFilter, JobRefusal, JobState, QueueQuery,
    SetHold, Signal, UpdateJobs,
};
use muster_slurm::refusal::{self, Code};
use muster_slurm::syntax::signal;
use serde_json::Value as Json;

use super::fields::{self, JOB, words};
use super::{RestCall, RestError, error};
use crate::host::users;
use crate::json::queue::JobRecords;
use crate::json::{self, record};
use crate::scontrol::update_job;
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::step::SlurmStepId;
use crate::views::target::JobSelector;
use crate::views::{states, target};

fn selectors(ids: &[impl AsRef<str>]) -> Result<Vec<JobSelector>, RestError> {
    let parse = |id: &str| {
        JobSelector::parse(id)
            .ok_or_else(|| RestError::invalid(format!("{id:.80} is not a job id")))
    };
    ids.iter().map(AsRef::as_ref).filter(|id| !id.is_empty()).map(parse).collect()
}

/// No ids stand for every job.
fn filter_of(jobs: &[JobSelector]) -> JobFilter {
    if jobs.is_empty() { JobFilter::default() } else { target::filter(jobs) }
}

fn queue(call: &RestCall, ids: &[&str]) -> Result<Answer, RestError> {
    let query = QueueQuery {
        filter: Some(filter_of(&selectors(ids)?)),
        recently_ended: true,
        ..QueueQuery::default()
    };
    let mut answer = call.client().read(Subject::Queue(query))?;
    match answer.refused.take() {
        Some(refused) if refused.code() != Code::InvalidJobId => Err(refused.into()),
        _ => Ok(answer),
    }
}

fn ranked(answer: &Answer) -> Vec<DisplayedJob<'_>> {
    let mut jobs = Vec::from_iter(DisplayedJob::all(answer, MemoryUnits::Fitting));
    jobs.sort_by_key(DisplayedJob::rank);
    jobs
}

pub fn read(call: &mut RestCall) -> Result<(), RestError> {
    let answer = queue(call, &[call.name])?;
    let cluster = call.read(Subject::Cluster(ClusterQuery::default()))?;
    let records = JobRecords::new(&cluster);
    call.found(json::JOBS, Code::InvalidJobId, ranked(&answer).iter().map(|job| records.job(job)))
}

pub fn states(call: &mut RestCall) -> Result<(), RestError> {
    let answer = queue(call, &call.parameter("job_id"))?;
    call.list(json::plain("jobs"), ranked(&answer).iter().map(json::queue::state))
}

fn change(call: &RestCall, command: impl Fn(u64) -> Action) -> Result<Vec<JobRefusal>, RestError> {
    let mut client = call.client();
    client.begin_command()?;
    Ok(client.change_jobs(command)??.refusals)
}

pub fn update(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let can_change = |key: &str| {
        ["hold", "job_id"].contains(&key)
            || JOB.iter().any(|it| it.key == key && !it.setting.is_empty())
    };
    if let Some(key) = fields::unknown(&body, can_change).first() {
        return Err(RestError::invalid(format!("the field {key} cannot be changed")));
    }
    let filter = Some(target::filter(&selectors(&[call.name])?));
    let mut hold = body["hold"].as_bool();
    let mut refusals = Vec::new();
    let settings = fields::settings(JOB, &body)?;
    if !settings.is_empty() || hold.is_none() {
        let parsed = update_job::parse(&[vec![format!("JobId={}", call.name)], settings].concat())?;
        hold = parsed.hold.then_some(true).or(hold);
        let changes = Vec::from_iter(
            parsed.changes.into_iter().map(|field| JobChange { field: Some(field) }),
        );
        if !changes.is_empty() {
            refusals = change(call, |after| {
                Action::UpdateJobs(UpdateJobs {
                    filter: filter.clone(),
                    changes: changes.clone(),
                    after,
                })
            })?;
        }
    }
    if let (Some(holds), []) = (hold, &refusals[..]) {
        let hold = if holds { Hold::Admin } else { Hold::None }.into();
        refusals =
            change(call, |after| Action::SetHold(SetHold { filter: filter.clone(), hold, after }))?;
    }
    match refusals.first() {
        Some(refused) => {
            let refusal = refusal::refuse_with(refused.code(), &*refused.filter_message);
            Err(muster_proto::v1::Refusal { slurm_error: refused.slurm_error, ..refusal }.into())
        }
        None => call.document(record!("results" => Json::Null)),
    }
}

/// Without a signal, or with KILL for more than the script, the jobs are cancelled.
fn signal(name: &str, flags: &[String]) -> Result<Option<Signal>, RestError> {
    let has = |flag: &str| flags.iter().any(|it| it.eq_ignore_ascii_case(flag));
    let number = match name {
        "" => libc::SIGKILL as u32,
        _ => signal::parse(name)
            .map_err(|expected| RestError::invalid(format!("signal: {expected}")))?,
    };
    let scope = match (has("FULL_JOB"), has("BATCH_JOB")) {
        (true, _) => Scope::Everything,
        (_, true) => Scope::Script,
        _ => Scope::Steps,
    };
    Ok((number != libc::SIGKILL as u32 || scope == Scope::Script)
        .then_some(Signal { number, scope: scope.into() }))
}

fn send(call: &mut RestCall, cancel: Cancel) -> Result<(), RestError> {
    let refusals = change(call, |after| Action::Cancel(Cancel { after, ..cancel.clone() }))?;
    if !call.name.is_empty() && refusals.iter().any(|it| it.code() == Code::InvalidJobId) {
        return Err(RestError::absent(Code::InvalidJobId, call.name, json::plain("status")));
    }
    let status = refusals.iter().map(|refused| {
        let message = refusal::message(refused.code());
        record!(
            "error.string" => message,
            "error.code" => error::number(refused.code()),
            "error.message" => message,
            "step_id" => JobSelector::refused(refused).to_string(),
            "job_id" => json::number(refused.job),
            "federation.sibling" => "",
        )
    });
    call.list(json::plain("status"), status)
}

pub fn cancel(call: &mut RestCall) -> Result<(), RestError> {
    let jobs = selectors(&[call.name])?;
    let step = match jobs[0].step {
        Some(SlurmStepId::Numbered(step)) => Some(step),
        Some(_) => {
            return Err(RestError::invalid("only a numbered step can be cancelled by itself"));
        }
        None => None,
    };
    let flags = Vec::from_iter(call.parameter("flags").into_iter().map(String::from));
    let signal = signal(&call.parameter("signal").concat(), &flags)?;
    send(call, Cancel { filter: Some(target::filter(&jobs)), signal, step, ..Cancel::default() })
}

pub fn cancel_many(call: &mut RestCall) -> Result<(), RestError> {
    const KEYS: [&str; 13] = [
        "account",
        "flags",
        "job_name",
        "jobs",
        "partition",
        "qos",
        "reservation",
        "signal",
        "job_state",
        "user_id",
        "user_name",
        "wckey",
        "nodes",
    ];
    let body = call.body()?;
    if let Some(key) = fields::unknown(&body, |key| KEYS.contains(&key)).first() {
        return Err(RestError::invalid(format!("the field {key} is not supported")));
    }
    let list =
        |key: &str| Vec::from_iter(words(&body[key]).into_iter().filter(|it| !it.is_empty()));
    let unknown =
        |what: &str, name: &str| RestError::invalid(format!("there is no {what} {name:.80}"));
    let uid = |name: &String| users::uid(name).ok_or_else(|| unknown("user", name));
    let state = |name: &String| {
        let mut live = [JobState::Pending, JobState::Running, JobState::Suspended].into_iter();
        live.find(|it| states::of(*it).long == name)
            .map(i32::from)
            .ok_or_else(|| unknown("live state", name))
    };
    let jobs = selectors(&list("jobs"))?;
    let filter = JobFilter {
        accounts: list("account"),
        names: list("job_name"),
        partitions: list("partition"),
        qos: list("qos"),
        reservations: list("reservation"),
        wckeys: list("wckey"),
        nodes: list("nodes").join(","),
        uids: [list("user_id"), list("user_name")]
            .concat()
            .iter()
            .map(uid)
            .collect::<Result<_, _>>()?,
        states: list("job_state").iter().map(state).collect::<Result<_, _>>()?,
        ..filter_of(&jobs)
    };
    if filter == JobFilter::default() || jobs.iter().any(|job| job.step.is_some()) {
        return Err(RestError::invalid("name whole jobs, or give a condition"));
    }
    let signal = signal(&list("signal").concat(), &list("flags"))?;
    send(call, Cancel { filter: Some(filter), signal, ..Cancel::default() })
}
