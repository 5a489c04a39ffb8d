//! Takes in the jobs that another scheduler ran, each attempt once.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{AttemptId, Import, Imported, ImportedJob, JobState, Refusal, reply};
use prost::Message;

use super::select::Asking;
use super::{Decision, sizes};
use crate::limits::{IMPORTED_JOB_BYTES, JOBS_PER_COMMAND};
use crate::policy::fair_tree::remainder;
use crate::refusal::{Code, refuse_with};
use crate::state::{Job, State};
use crate::tasks::TaskSet;
use crate::tres::BILLION;
use crate::units::{JobId, Minutes, Time};

/// The other scheduler's clock may be this far ahead.
const SKEW: Duration = Duration::from_mins(5);

/// Orders the attempts of one job: its end, its start, and whether it was the last.
type Turn = (Time, Option<Time>, bool);

pub(super) fn import(
    Asking { state, past, .. }: Asking,
    Import { jobs, last_job, only_check }: Import,
) -> Result<Decision, Refusal> {
    if jobs.len() > JOBS_PER_COMMAND || last_job >= u32::MAX.into() {
        let detail = format!("it takes {JOBS_PER_COMMAND} jobs at once, with ids of 32 bits");
        return Err(refuse_with(Code::TooLarge, detail));
    }
    let (mut events, mut counts) = (Vec::new(), Imported::default());
    let mut latest = BTreeMap::<JobId, (u32, Turn)>::new();
    let mut next = state.next_job_id().0;
    for mut job in jobs {
        let id = JobId(job.attempt.unwrap_or_default().job);
        let invalid = |cause: &str| refuse_with(Code::InvalidImport, format!("job {id} {cause}"));
        check(state, id, &job).map_err(|cause| invalid(&cause))?;
        let known = state.job(id).or(past.jobs.get(&id));
        if known.is_some_and(|job| !job.is_imported()) {
            return Err(invalid("has the id of a job that was submitted here"));
        }
        let before = latest.get(&id).copied().or(known.map(|it| (it.attempt.number, turn(it))));
        let own = (Time(job.end_ms), job.start_ms.map(Time), job.state() != JobState::Requeued);
        if before.is_some_and(|(_, before)| own <= before) {
            counts.known += 1;
            continue;
        }
        let attempt = before.map_or(0, |(number, _)| number + 1);
        latest.insert(id, (attempt, own));
        job.attempt = Some(AttemptId { job: id.0, attempt });
        job.weight_billionths = weight(state, &job);
        counts.without_association += u32::from(!associate(state, &mut job));
        counts.added += 1;
        next = next.max(id.0 + 1);
        events.push(Kind::JobImported(job));
    }
    events.extend((last_job >= next).then_some(Kind::JobIdsTaken(last_job)));
    events.retain(|_| !only_check);
    Ok(Decision { events, result: reply::Result::Imported(counts) })
}

fn turn(job: &Job) -> Turn {
    let (at, requeued) = job.end().map(|end| (end.at, end.requeued)).unwrap_or_default();
    (at, job.run().map(|run| run.started), !requeued)
}

fn check(state: &State, id: JobId, job: &ImportedJob) -> Result<(), String> {
    use JobState::*;
    let spec = job.spec.as_ref().filter(|_| job.owner.is_some()).ok_or("lacks a part")?;
    sizes::check_spec(spec).map_err(|refusal| format!("is too large: {}", refusal.detail))?;
    let has_tasks = |part: &muster_proto::v1::Tasks| {
        TaskSet::from_ranges(&part.ranges).is_some_and(|tasks| !tasks.is_empty())
    };
    let is_live = [Unspecified, Pending, Running, Completing, Suspended, SpecialExit];
    let faults = [
        (!(1..u32::MAX.into()).contains(&id.0), "has an id that is out of range"),
        (is_live.contains(&job.state()), "has not ended"),
        (!job.tasks.iter().all(has_tasks), "is a part of an array with no task"),
        (job.start_ms.is_some() != job.allocation.is_some(), "has a start or nodes, and not both"),
        (
            job.submit_ms.min(job.end_ms) < 0 || job.start_ms.is_some_and(|it| it < 0),
            "is from before 1970",
        ),
        (job.start_ms > Some(job.end_ms), "ends before it starts"),
        (Time(job.end_ms) > state.now() + SKEW, "ends in the future; is the time zone right?"),
        (job.encoded_len() > IMPORTED_JOB_BYTES, "has too many CPUs or steps"),
    ];
    faults.iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, cause)| Err((*cause).to_owned()))
}

/// Returns whether there is an association for it.
fn associate(state: &State, job: &mut ImportedJob) -> bool {
    let (Some(spec), Some(owner)) = (&mut job.spec, &job.owner) else { return false };
    let find = |partition: &str| state.directory().find(&spec.account, &owner.name, partition);
    let own = spec.partitions.first().and_then(|it| find(it)).or_else(|| find(""));
    spec.association = own.filter(|_| !owner.name.is_empty()).map_or(0, |it| it.id);
    spec.association != 0
}

/// The mean, over its run, of what decay has left of each moment's usage.
fn weight(state: &State, job: &ImportedJob) -> u64 {
    const SAMPLES: u32 = 16;
    let half_life = Minutes(state.config().priorities.unwrap_or_default().half_life_minutes);
    let Some(start) = job.start_ms.map(Time).filter(|_| half_life.0 > 0) else {
        return BILLION as u64;
    };
    let ran = Time(job.end_ms).since(start);
    let moments = (0..SAMPLES).map(|nth| start + ran * (2 * nth + 1) / (2 * SAMPLES));
    let left = moments.map(|then| remainder(state.now().since(then), half_life.horizon()));
    left.sum::<u64>() / u64::from(SAMPLES)
}
