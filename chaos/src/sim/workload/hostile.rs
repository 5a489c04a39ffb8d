//! Commands that are far larger than what they ask for, by malice or by a script's mistake.

use muster_proto::v1::command::Action;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{
    Cancel, Import, ImportedJob, JobChange, JobFilter, Submit, TaskRange, Tasks, UpdateJobs,
};

use super::{WorkloadInputs, jobs, named};
use crate::sim::site::USERS;

pub fn command(draw: &mut WorkloadInputs) -> Action {
    match draw.rng.u32(..4) {
        0 => Action::Submit(wordy_job(draw)),
        1 => Action::UpdateJobs(typo(draw)),
        2 => Action::Cancel(nothing_there(draw)),
        _ => {
            draw.uid = USERS[2];
            Action::Import(Import {
                jobs: vec![ImportedJob::default(); 100_000],
                ..Import::default()
            })
        }
    }
}

/// Makes a job whose lists are padded or repeat themselves.
fn wordy_job(draw: &mut WorkloadInputs) -> Submit {
    let mut job = jobs::submit(draw);
    let spec = job.spec.get_or_insert_default();
    let other = draw.array().unwrap_or(draw.last_job);
    spec.array = format!("{}0-3", "0".repeat(200_000));
    spec.dependency = format!("aftercorr{}", format!(":{other}").repeat(18_000));
    spec.resources.get_or_insert_default().excluded_nodes = "n1,".repeat(10_000);
    job
}

/// Makes an update with a huge host list, for all of a user's jobs.
fn typo(draw: &mut WorkloadInputs) -> UpdateJobs {
    let filter = Some(JobFilter { uids: vec![draw.uid], ..JobFilter::default() });
    let changes = vec![JobChange { field: Some(Field::ExcludedNodes("n[1-20000]".into())) }];
    UpdateJobs { filter, changes, after: 0 }
}

fn nothing_there(draw: &mut WorkloadInputs) -> Cancel {
    const ABSENT: u64 = 1 << 40;
    let ranges = [0, 1].map(|first| TaskRange { first, last: 9000, step: 3 }).into();
    let tasks = JobFilter { tasks: vec![Tasks { array: ABSENT, ranges }], ..JobFilter::default() };
    let filter = if draw.rng.bool() { Some(tasks) } else { named(ABSENT..ABSENT + 10_000) };
    Cancel { filter, ..Cancel::default() }
}
