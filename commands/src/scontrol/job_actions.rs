//! `scontrol top`, `notify`, `wait_job`, `completing` and `token`.

use muster_client::console::Exit;
use muster_client::{JobWatch, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::{JobFilter, JobState, Notify, QueueQuery, TokenRequest};
use muster_slurm::refusal;
use muster_slurm::syntax::number;
use muster_slurm::units::JobId;

use super::job_control::{change, id_filter, invalid_id};
use super::words::{KeyAssignment, find, only, too_few};
use super::{NAME, ScontrolShell};
use crate::table::{CellValue, MemoryUnits};
use crate::views::job::{DisplayedJob, seconds_between};

/// Slurm's default, and what it takes `infinite` for.
const TOKEN_LIFESPAN_S: u32 = 1800;
const LONGEST_LIFESPAN_S: u32 = i32::MAX as u32;

/// The first job of the list ends up first.
pub fn top(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let list = only("top", words)?;
    let ids = list.trim_start_matches(|c: char| c.is_ascii_alphabetic() || c == '=');
    for word in ids.rsplit(',') {
        let id = number(word).ok_or_else(|| invalid_id(word))?;
        if let Reply::Refused(refused) = shell.execute(Action::Top(id))? {
            let message = refusal::message(refused.code());
            return Err(Exit::silent(1).and_bare(format_args!("{message} for job {id}")));
        }
    }
    Ok(())
}

pub fn notify(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let [id, text @ ..] = words else { return Err(too_few("notify")) };
    let failure = |code| {
        Exit::silent(1).and_bare(format_args!("job notify failure: {}", refusal::message(code)))
    };
    let filter = Some(id_filter(id).ok_or_else(|| failure(refusal::Code::InvalidJobId))?);
    let notify = Notify { filter, text: text.join(" "), after: 0 };
    text.first().ok_or_else(|| too_few("notify"))?;
    let changed = change(shell, "slurm_notify_job", |after| {
        Action::Notify(Notify { after, ..notify.clone() })
    })?;
    changed.refusals.first().map_or(Ok(()), |refused| Err(failure(refused.code())))
}

/// A job has its nodes from the moment it starts, so this waits only for the start.
pub fn wait_job(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let word = only("wait_job", words)?;
    let problem = || Exit::silent(1).and_named(format_args!("Problem running job {word}"));
    let id = JobId(number(word).ok_or_else(problem)?);
    shell.checked_client()?.run(async |connection| {
        let mut watch = JobWatch::new(connection, id, Some(NAME));
        loop {
            match watch.next().await.map_err(|_| problem())?.state() {
                JobState::Pending => {}
                JobState::Running | JobState::Suspended => break,
                _ => return Err(problem()),
            }
        }
        console::notice(NAME, format_args!("Nodes are ready for job {id}"));
        Ok(())
    })
}

/// The jobs that have been told to stop, and still hold their nodes.
pub fn completing(shell: &mut ScontrolShell, _: &[String]) -> Result<(), Exit> {
    let filter =
        Some(JobFilter { states: vec![JobState::Completing.into()], ..JobFilter::default() });
    let query = QueueQuery { filter, skip_hidden: !shell.switches.all, ..QueueQuery::default() };
    let answer = shell.load("slurm_load_jobs", Subject::Queue(query))?;
    shell.print(answer.now_ms, |page| {
        DisplayedJob::all(&answer, MemoryUnits::Fitting).try_for_each(|job| {
            let since = job.view.stop_ms.unwrap_or(job.now_ms);
            let lasted = CellValue::Padded(seconds_between(since, job.now_ms));
            let [since, lasted, nodes] =
                [CellValue::time(since), lasted, job.nodes()].map(|it| page.text(&it).into_owned());
            let id = job.view.id;
            page.line(format!(
                "JobId={id} EndTime={since} CompletingTime={lasted} Nodes(COMPLETING)={nodes} "
            ))
        })
    })
}

pub fn token(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let mut request = TokenRequest { user: String::new(), lifespan_s: TOKEN_LIFESPAN_S };
    for word in words {
        let invalid = || Exit::error(format_args!("Invalid option: {word}"));
        let KeyAssignment { key, value, .. } = KeyAssignment::of(word).ok_or_else(invalid)?;
        match find(&[("username", 1, true), ("lifespan", 1, false)], key).ok_or_else(invalid)? {
            (_, true) => request.user = value.into(),
            _ if ["infinite", "unlimited"].contains(&&*value.to_ascii_lowercase()) => {
                request.lifespan_s = LONGEST_LIFESPAN_S
            }
            _ => {
                request.lifespan_s =
                    number(value).filter(|seconds| *seconds > 0).ok_or_else(invalid)?
            }
        }
    }
    let token = shell.load("slurm_fetch_token", Subject::IssueToken(request))?.token;
    console::print(format!("SLURM_JWT={token}\n"))
}
