//! Compares the accounts of a run with one another. There is no I/O here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use muster_proto::v1::JobState;
use muster_proto::v1::stop::Cause;

use super::NODE_TIMEOUT;
use super::evidence::{JobTraceLine, RunEvidence};
use super::users::{SbatchAnswer, UserSubmission};
use crate::check::log::{LoggedAttempt, LoggedJob};

/// Returns one line for each thing that is wrong.
pub fn findings(evidence: &RunEvidence) -> Vec<String> {
    let mut findings = Vec::new();
    let mut ids = BTreeMap::<_, Vec<_>>::new();
    for (&id, logged_job) in &evidence.logged_jobs {
        ids.entry(logged_job.name()).or_default().push(id);
    }
    for job in &evidence.submissions {
        let checked = check_job(evidence, job, &ids.remove(&*job.name).unwrap_or_default());
        findings.extend(checked.err().map(|error| format!("{}: {error:#}", job.name)));
    }
    findings.extend(ids.keys().map(|name| format!("nobody submitted {name}")));
    for id in evidence.sacct_jobs.keys().filter(|id| !evidence.logged_jobs.contains_key(id)) {
        findings.push(format!("sacct has job {id}, and the log has not"));
    }
    for &(id, number) in evidence.marks.keys() {
        if evidence
            .logged_jobs
            .get(&id)
            .is_none_or(|logged_job| number >= logged_job.attempts.len())
        {
            findings.push(format!("attempt {number} of job {id} ran, and is not in the log"));
        }
    }
    for (node, when, outage) in &evidence.outages {
        let mut absences = evidence.absences.iter().filter(|absence| absence.node == node);
        let was_absent = absences.any(|it| (it.from..it.to + NODE_TIMEOUT).contains(when));
        if outage.drained || !was_absent {
            findings.push(format!("the healthy {node} was taken out of service: {outage:?}"));
        }
    }
    findings
}

/// `ids` are the logged jobs that have this submission's name.
fn check_job(evidence: &RunEvidence, job: &UserSubmission, ids: &[u64]) -> Result<()> {
    let id = match (job.told, ids) {
        (SbatchAnswer::MayBeTaken | SbatchAnswer::NotTaken, []) => return Ok(()),
        (SbatchAnswer::MayBeTaken, &[id]) => id,
        (SbatchAnswer::Id(told), &[id]) if told == id => id,
        (told, _) => bail!("sbatch said {told:?}, and the log has {ids:?}"),
    };
    let logged_job = &evidence.logged_jobs[&id];
    let account = evidence.sacct_jobs.get(&id).with_context(|| format!("sacct lacks job {id}"))?;
    ensure!(
        (&account.name, account.uid, logged_job.owner.uid, account.attempts.len())
            == (&job.name, job.uid, job.uid, logged_job.attempts.len()),
        "sacct says {account:?} of {logged_job:?}"
    );
    for (number, (attempt, row)) in logged_job.attempts.iter().zip(&account.attempts).enumerate() {
        let marks = evidence.marks.get(&(id, number)).map_or(&[][..], Vec::as_slice);
        let state = attempt.state().as_str_name().trim_start_matches("JOB_STATE_");
        let outcome = attempt.outcome().cloned().unwrap_or_default();
        let status = format!("{}:{}", outcome.exit_code, outcome.signal);
        let is_shown = row.state == state && (row.status == status || !ran_to_its_end(attempt));
        ensure!(is_shown, "sacct says {row:?} of job {id}, and the log {state} {status}");
        check_attempt(job, attempt, marks).with_context(|| format!("job {id}.{number}"))?;
    }
    check_final_state(job, logged_job)
        .with_context(|| format!("job {id} is {:?}", logged_job.state()))
}

fn ran_to_its_end(attempt: &LoggedAttempt) -> bool {
    matches!(attempt.state(), JobState::Completed | JobState::Failed)
}

fn check_attempt(
    job: &UserSubmission,
    attempt: &LoggedAttempt,
    marks: &[JobTraceLine],
) -> Result<()> {
    let host = attempt.nodes().next();
    let whole = ["began", "ended"].map(|what| JobTraceLine {
        what: what.into(),
        name: job.name.clone(),
        node: host.unwrap_or_default().into(),
    });
    ensure!(whole.starts_with(marks), "it was given {host:?}, and left the marks {marks:?}");
    let outcome = attempt.outcome().cloned().unwrap_or_default();
    if ran_to_its_end(attempt) {
        ensure!(marks == whole, "it has an exit status, and did not run to its end");
        let is_true = (outcome.exit_code, outcome.signal) == (job.exit_code.into(), 0)
            && (attempt.state() == JobState::Completed) == (job.exit_code == 0);
        ensure!(is_true, "it exited with {}, and the log has {outcome:?}", job.exit_code);
    } else if attempt.state() == JobState::NodeFail {
        // `findings` checks whether the node was rightly marked down.
        let lost_a_node = outcome.detail.ends_with("stopped responding")
            || attempt.stop.as_ref().is_some_and(|stop| stop.cause() == Cause::NodeLost);
        ensure!(lost_a_node, "its exit status was lost: {outcome:?}");
    }
    Ok(())
}

fn check_final_state(job: &UserSubmission, logged_job: &LoggedJob) -> Result<()> {
    let has_started = logged_job.attempts.iter().any(|attempt| attempt.allocation.is_some());
    ensure!(!(job.never_free && has_started), "it started while it was held");
    ensure!(job.may_requeue || logged_job.attempts.len() == 1, "it was requeued against its will");
    match logged_job.state() {
        JobState::Completed | JobState::Failed => {}
        JobState::Cancelled => ensure!(job.cancelled, "nobody cancelled it"),
        JobState::NodeFail => ensure!(!job.may_requeue, "it was not requeued"),
        _ => bail!("no job of this run should be left so"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use muster_proto::v1::{Allocation, JobEnded, JobSpec, Outage, Outcome, Share, User};

    use super::*;

    /// Job 7 ran on n1, and exited with 3.
    fn sound() -> RunEvidence {
        let job = UserSubmission {
            name: "a".into(),
            uid: 5,
            exit_code: 3,
            may_requeue: true,
            told: SbatchAnswer::Id(7),
            cancelled: false,
            never_free: false,
        };
        let shares = vec![Share { node: "n1".into(), ..Share::default() }];
        let outcome = Some(Outcome { exit_code: 3, ..Outcome::default() });
        let attempt = LoggedAttempt {
            allocation: Some(Allocation { shares, ..Allocation::default() }),
            end: Some(JobEnded { state: JobState::Failed.into(), outcome, ..JobEnded::default() }),
            ..LoggedAttempt::default()
        };
        let logged_job = LoggedJob {
            request: "r".into(),
            owner: User { uid: 5, ..User::default() },
            spec: JobSpec { name: "a".into(), ..JobSpec::default() },
            attempts: vec![attempt],
            ..LoggedJob::default()
        };
        let mut evidence = RunEvidence {
            submissions: vec![job],
            logged_jobs: [(7, logged_job)].into(),
            ..<_>::default()
        };
        evidence.read_marks("began 7 0 a n1\nended 7 0 a n1").unwrap();
        evidence.read_sacct("7|a|5|FAILED|3:0").unwrap();
        evidence
    }

    #[test]
    fn each_kind_of_lie_is_found() {
        assert_eq!(findings(&sound()), [""; 0]);
        type Lie = (&'static str, fn(&mut RunEvidence));
        let lies: [Lie; 12] = [
            ("the log has []", |it| it.logged_jobs.clear()),
            ("the log has [7, 8]", |evidence| {
                drop(evidence.logged_jobs.insert(8, evidence.logged_jobs[&7].clone()))
            }),
            ("said NotTaken", |it| it.submissions[0].told = SbatchAnswer::NotTaken),
            ("nobody submitted", |it| it.submissions.clear()),
            ("sacct lacks", |it| it.sacct_jobs.clear()),
            ("sacct says", |evidence| {
                evidence.sacct_jobs.get_mut(&7).unwrap().attempts[0].status = "0:0".into()
            }),
            ("left the marks", |it| it.read_marks("began 7 0 a n1").unwrap()),
            ("is not in the log", |it| it.read_marks("began 7 1 a n1").unwrap()),
            ("did not run", |it| it.marks.clear()),
            ("exited with 4", |it| it.submissions[0].exit_code = 4),
            ("while it was held", |it| it.submissions[0].never_free = true),
            ("the healthy n1", |evidence| {
                evidence.outages.push(("n1".into(), SystemTime::UNIX_EPOCH, Outage::default()))
            }),
        ];
        for (words, lie) in lies {
            let mut evidence = sound();
            lie(&mut evidence);
            let found = findings(&evidence);
            assert!(found.iter().any(|line| line.contains(words)), "{words}: {found:?}");
        }
    }
}
