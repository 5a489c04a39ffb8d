//! `muster undo`: shows what undoing a command would do, asks, and has the leader do it.

use std::io::{self, IsTerminal};

use clap::{ArgGroup, Args};
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Undo, UndoPlan, UndoQuery, reply};
use muster_slurm::syntax::number;

use super::consent::answers_yes;
use super::log_time;

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct UndoArgs {
    /// The entry that `muster log show` gives for the change, in quotes: '#120'. If the entry holds
    /// several commands, '#120.3' names the one with the entry's event 3
    #[arg(value_name = "'#INDEX'", value_parser = place, group = "which")]
    change: Option<UndoQuery>,
    /// Your latest change, apart from submissions and steps
    #[arg(long, group = "which")]
    last: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

fn place(text: &str) -> Result<UndoQuery, String> {
    let (index, ordinal) = text.split_once('.').map_or((text, None), |(at, n)| (at, Some(n)));
    let ordinal = ordinal.map(|digits| number(digits).ok_or("expected a place such as '#120.3'"));
    Ok(UndoQuery { index: Some(log_time::index(index)?), ordinal: ordinal.transpose()? })
}

impl UndoArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let mut connection = ClusterConnection::find()?;
        let query = self.change.filter(|_| !self.last).unwrap_or_default();
        let plan = granted(connection.read(Subject::Undo(query)).await?)?.undo.unwrap_or_default();
        let first = plan.undo.ok_or(muster_client::Error::UnexpectedReply)?;
        console::print(show(&plan, first.index))?;
        if !self.yes && !confirm()? {
            return Err(Exit::error("nothing was undone"));
        }
        carry_out(&mut connection, first).await?;
        console::print(format!("#{} is undone.\n", first.index))
    }
}

fn show(plan: &UndoPlan, index: u64) -> String {
    let UndoPlan { by, change, steps, losses, .. } = plan;
    let time = log_time::format(plan.time_ms, &TimeZone::system());
    let mut lines = vec![format!("#{index} is {change}, by {by} at {time}.")];
    for (heading, list) in [("To undo it:", steps), ("What does not come back:", losses)] {
        lines.extend((!list.is_empty()).then(|| heading.to_owned()));
        lines.extend(list.iter().map(|line| format!("  {line}")));
    }
    lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))).collect()
}

fn confirm() -> Result<bool, Exit> {
    if !io::stdin().is_terminal() {
        return Err(Exit::error("nothing was undone: there is no terminal to ask on; add --yes"));
    }
    console::print("Undo it? [y/N] ")?;
    answers_yes().map_err(|error| Exit::error(format_args!("cannot read the answer: {error}")))
}

/// Sends a command for each page of the plan.
async fn carry_out(connection: &mut ClusterConnection, first: Undo) -> Result<(), Exit> {
    let mut rest = first;
    while rest.steps > 0 {
        let failure = match connection.execute(Action::Undo(rest)).await {
            Ok(reply::Result::Undoing(left)) => {
                rest = left;
                continue;
            }
            Ok(reply::Result::Refused(refusal)) => refused(refusal),
            Ok(_) => muster_client::Error::UnexpectedReply.into(),
            Err(error) => error.into(),
        };
        return Err(match first.steps - rest.steps {
            0 => failure,
            done => failure.and_error(format_args!(
                "{done} of {} jobs were done; `muster undo '#{}.{}'` shows what is left",
                first.steps, first.index, first.ordinal
            )),
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_an_index_and_perhaps_an_ordinal() {
        assert_eq!(place("#12"), Ok(UndoQuery { index: Some(12), ordinal: None }));
        assert_eq!(place("12.3"), Ok(UndoQuery { index: Some(12), ordinal: Some(3) }));
        for text in ["", "#", "#-1", "#1.", "#1.2.3", "#.1", "last"] {
            assert!(place(text).is_err(), "{text}");
        }
    }
}
