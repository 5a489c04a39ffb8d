//! `--dry-run`: asks the leader what some commands would do, and words its answer.

use muster_client::visible::visible;
use muster_client::{BlockingClient, Error};
use muster_proto::v1::affected_jobs::Effect;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{AffectedJob, AffectedJobs, Command, Refusal, Rehearsal, RehearsalQuery};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::counted;
use prost::Message;

pub const HELP: &str = "Change nothing, and say what this would do to the queue";
const UNAFFECTED: &str = "No job would be affected.";

/// Gives the refusal if one of the commands would be refused.
pub fn ask(
    client: &mut BlockingClient,
    actions: impl IntoIterator<Item = Action>,
) -> Result<Result<Rehearsal, Refusal>, Error> {
    let encoded = |action| Command { action: Some(action), ..Command::default() }.encode_to_vec();
    let commands = actions.into_iter().map(|action| encoded(action).into()).collect();
    let answer = client.read(Subject::Rehearsal(RehearsalQuery { commands }))?;
    match answer.refused {
        Some(refusal) if refusal.detail == "a query needs a known subject" => {
            let cause = "the leader or this host's agent runs a release that has no dry runs";
            Ok(Err(refuse_with(Code::Disabled, cause)))
        }
        Some(refusal) => Ok(Err(refusal)),
        None => answer.rehearsal.map(Ok).ok_or(Error::UnexpectedReply),
    }
}

/// The effects on jobs. There are no lines if no job is pending or affected.
pub fn lines(rehearsal: &Rehearsal) -> Vec<String> {
    match &rehearsal.affected[..] {
        [] if rehearsal.has_pending_jobs => vec![UNAFFECTED.into()],
        affected => affected.iter().flat_map(section).collect(),
    }
}

/// All that a dry run of one of Slurm's commands prints.
pub fn text(rehearsal: &Rehearsal) -> String {
    let effects = Some(lines(rehearsal).join("\n")).filter(|effects| !effects.is_empty());
    format!(
        "{}\nThis was a dry run: nothing was changed.\n",
        effects.as_deref().unwrap_or(UNAFFECTED)
    )
}

fn section(affected: &AffectedJobs) -> Vec<String> {
    let AffectedJobs { count, hidden, jobs, .. } = affected;
    let heading = format!("{} would {}", counted(*count, "job"), phrase(affected.effect()));
    if matches!(affected.effect(), Effect::MovedUp | Effect::MovedBack) {
        return vec![heading + "."];
    }
    let mut lines = vec![heading + ":"];
    let rows = Vec::from_iter(jobs.iter().map(cells));
    let [id_width, user_width, name_width] =
        [0, 1, 2].map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    lines.extend(rows.iter().map(|[id, user, name, detail]| {
        let line = format!("  {id:id_width$}  {user:user_width$}  {name:name_width$}  {detail}");
        line.trim_end().to_owned()
    }));
    let listed: u64 = jobs.iter().map(|job| u64::from(job.count)).sum();
    let unlisted = count.saturating_sub(listed + hidden);
    lines.extend((unlisted > 0).then(|| format!("  ({unlisted} more)")));
    lines.extend((*hidden > 0).then(|| format!("  ({hidden} hidden by PrivateData)")));
    lines
}

fn cells(job: &AffectedJob) -> [String; 4] {
    let AffectedJob { id, user, name, detail, place_before, place_after, .. } = job;
    let detail = match place_after {
        0 => detail,
        _ => &format!("{detail}: place {place_before} -> {place_after}"),
    };
    [id, user, name, detail].map(|text| visible(text.as_bytes()).into_owned())
}

fn phrase(effect: Effect) -> &'static str {
    match effect {
        Effect::Unspecified => "be affected in another way",
        Effect::Cancelled => "be cancelled",
        Effect::StepCancelled => "have a step cancelled",
        Effect::Signalled => "be signalled",
        Effect::Preempted => "be preempted",
        Effect::Ended => "be ended",
        Effect::Shrunk => "run on with fewer nodes",
        Effect::Started => "start",
        Effect::Delayed => "wait instead of starting now",
        Effect::Blocked => "stop being able to start",
        Effect::Unblocked => "become able to start",
        Effect::Overtaking => "move ahead of others in the queue",
        Effect::Overtaken => "fall behind others in the queue",
        Effect::MovedUp => "move up only because jobs ahead leave the queue",
        Effect::MovedBack => "move back only because jobs ahead join the queue",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_says_what_it_leaves_out_and_a_name_stays_text() {
        let job = |id: &str, count, name: &str| AffectedJob {
            id: id.into(),
            count,
            user: "ann".into(),
            name: name.into(),
            detail: "pending".into(),
            ..AffectedJob::default()
        };
        let jobs = vec![job("7", 1, "a\n\x1b[2J"), job("8_[1-4]", 4, "sweep")];
        let list = AffectedJobs { effect: Effect::Cancelled.into(), count: 10, hidden: 2, jobs };
        assert_eq!(
            section(&list),
            [
                "10 jobs would be cancelled:",
                r"  7        ann  a\n\u{1b}[2J  pending",
                "  8_[1-4]  ann  sweep         pending",
                "  (3 more)",
                "  (2 hidden by PrivateData)",
            ]
        );
    }
}
