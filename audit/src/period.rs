//! `muster period close`, which fixes a period's statements for good, and `muster period list`.

use std::io::{self, IsTerminal};

use clap::{Args, Subcommand};
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_core::facts::ClosedPeriods;
use muster_proto::json::Json;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClosedPeriod, PeriodsQuery, reply};
use muster_slurm::units::Time;
use muster_slurm::usage::Period;

use super::consent::answers_yes;
use super::log_time;
use super::source::LogSource;

#[derive(Subcommand)]
pub enum PeriodCommand {
    /// Fix the statements of a period that has ended. This cannot be undone
    Close(CloseArgs),
    /// List the closed periods, each with the entry that closed it
    List(ListArgs),
}

#[derive(Args)]
pub struct CloseArgs {
    /// The period's first second [default: the end of the last closed period, or else 1970]
    #[arg(long, short = 'S', value_name = "TIME", value_parser = log_time::since)]
    start: Option<i64>,
    /// The first second after the period
    #[arg(long, short = 'E', value_name = "TIME", value_parser = log_time::since)]
    end: i64,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

#[derive(Args)]
pub struct ListArgs {
    #[command(flatten)]
    source: LogSource,
    /// Print each period as a line of JSON
    #[arg(long)]
    json: bool,
}

impl PeriodCommand {
    pub async fn run(self) -> Result<(), Exit> {
        match self {
            Self::Close(close) => close.run().await,
            Self::List(list) => list.run().await,
        }
    }
}

async fn closed_periods(connection: &mut ClusterConnection) -> Result<Answer, Exit> {
    granted(connection.read(Subject::Periods(PeriodsQuery {})).await?)
}

fn period_of(closed: &ClosedPeriod) -> Period {
    closed.period.unwrap_or_default().into()
}

fn from_to(Period { since, until }: Period) -> String {
    let [since, until] = [since, until].map(|it| log_time::with_offset(it.0, &TimeZone::system()));
    format!("from {since} to {until}")
}

impl CloseArgs {
    async fn run(self) -> Result<(), Exit> {
        let mut connection = ClusterConnection::find()?;
        let period = self.checked(&closed_periods(&mut connection).await?)?;
        if !self.yes {
            confirm(period)?;
        }
        match connection.execute(Action::ClosePeriod(period.into())).await? {
            reply::Result::Done(_) => {}
            reply::Result::Refused(refusal) => return Err(refused(refusal)),
            _ => return Err(muster_client::Error::UnexpectedReply.into()),
        }
        console::print(format!("Closed the period {}.\n", from_to(period)))
    }

    /// Makes the leader's own check, so that nobody is asked about a period that would be refused.
    fn checked(&self, answer: &Answer) -> Result<Period, Exit> {
        let now = Time(answer.now_ms);
        let mut closed = ClosedPeriods::default();
        let mut periods = answer.closed_periods.iter().map(period_of);
        periods.try_for_each(|period| closed.close(period, now)).map_err(Exit::error)?;
        let span = closed.span();
        let since = self.start.map(Time).or(span.map(|span| span.until)).unwrap_or_default();
        let period = Period { since, until: Time(self.end) };
        closed.check_next(period, now).map_err(|cause| {
            let exit =
                Exit::error(format_args!("cannot close the period {}: {cause}", from_to(period)));
            span.into_iter().fold(exit, |exit, span| {
                exit.and_named(format_args!("the time {} is closed already", from_to(span)))
            })
        })?;
        Ok(period)
    }
}

fn confirm(period: Period) -> Result<(), Exit> {
    if !io::stdin().is_terminal() {
        return Err(Exit::error(
            "there is no terminal to ask on, so nothing was closed; give --yes",
        ));
    }
    console::print(format!(
        "This closes the period {}, for every account and for good.\n\
         Running jobs count up to its end. Later changes are corrections in the open period.\n\
         Close it? [y/N] ",
        from_to(period)
    ))?;
    match answers_yes().map_err(Exit::error)? {
        true => Ok(()),
        false => Err(Exit::silent(1).and_named("nothing was closed")),
    }
}

impl ListArgs {
    async fn run(self) -> Result<(), Exit> {
        let periods = closed_periods(&mut self.source.connect().await?).await?.closed_periods;
        if self.json {
            return console::print(String::from_iter(periods.iter().map(|it| it.to_json() + "\n")));
        }
        let zone = TimeZone::system();
        let row = |[start, end, closed, head]: [String; 4]| {
            format!("{start:25}  {end:25}  {closed:25}  {head}\n")
        };
        let rows = periods.iter().map(|closed| {
            let Period { since, until } = period_of(closed);
            let head = closed.head.clone().unwrap_or_default();
            let [start, end, closed] = [since.0, until.0, head.time_ms / 1000 * 1000]
                .map(|time_ms| log_time::with_offset(time_ms, &zone));
            [start, end, closed, format!("#{} {}", head.index, head.hash)]
        });
        let heading = ["Start", "End", "Closed", "Head"].map(String::from);
        console::print(String::from_iter([heading].into_iter().chain(rows).map(row)))
    }
}
