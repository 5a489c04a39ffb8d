//! `sacct`: jobs past and present, and what they used.

pub(crate) mod columns;
pub(crate) mod fields;
pub mod memory;
mod options;
pub(crate) mod row;
mod select;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Client, console};
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Payload};
use muster_slurm::refusal::Code;

use self::columns::Columns;
use self::fields::FIELDS;
pub(crate) use self::options::command;
use self::options::{Settings, Text, fatal};
use self::row::Row;
use self::select::Window;
use crate::table::{Page, Units};
use crate::views::job::Job;
use crate::views::step::Step;
use crate::{json, users, views};

const NAME: &str = "sacct";
const CALL: &str = "sacct:";

/// The command that submitted each job.
type SubmitLines = BTreeMap<u64, Vec<u8>>;

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = Settings::default();
    let operands = command().parse(&mut settings, args)?;
    if !operands.is_empty() {
        let unknown = |exit: Exit, word: &OsString| exit.and_error(format!(" {}", word.display()));
        return Err(operands.iter().fold(Exit::error("Unknown arguments:"), unknown));
    }
    let style = views::style(NAME);
    let window =
        settings.selection.window(&muster_client::now().to_zoned_datetime(style.zone.clone()))?;
    let report = Report::new(&settings, window, std::env::var("SACCT_FORMAT").ok())?;
    let mut client = Client::connect()?;
    let query = settings.selection.query(window, users::current_uid());
    let answer = views::load(&mut client, CALL, Subject::History(query))?;
    if let Some(text) = settings.text {
        return report.jobs(&answer).try_for_each(|job| print_text(&mut client, job.view.id, text));
    }
    let mut lines = SubmitLines::new();
    for job in report.jobs(&answer).filter(|_| report.columns.has("SubmitLine")) {
        let payload = payload(&mut client, job.view.id, Part::Invocation)?;
        let invocation = payload.and_then(|payload| payload.invocation);
        lines.insert(job.view.id, invocation.unwrap_or_default().command_line.join(&b' '));
    }
    views::print(&style, answer.now_ms, |page| report.render(&answer, &lines, page))
}

/// `None` for another user's job, and if the part that is wanted has been erased.
fn payload(client: &mut Client, job: u64, part: Part) -> Result<Option<Payload>, Exit> {
    let answer = client.read(Subject::Payload(job))?;
    match answer.refused {
        _ if answer.erased().any(|erased| erased == part) => {
            let part = part.as_str_name().to_lowercase();
            console::advise(NAME, format_args!("the {part} of job {job} has been erased"));
            Ok(None)
        }
        Some(refused) if refused.code() != Code::AccessDenied => {
            Err(views::refused_by(CALL, &refused))
        }
        _ => Ok(answer.payload),
    }
}

fn print_text(client: &mut Client, job: u64, text: Text) -> Result<(), Exit> {
    let (title, text) = match text {
        Text::Script => {
            let payload = payload(client, job, Part::Script)?;
            (format!("Batch Script for {job}"), payload.map(|p| p.script.to_vec()))
        }
        Text::Environment => {
            let payload = payload(client, job, Part::Environment)?;
            let variables = payload.and_then(|p| p.environment).map(|e| e.variables);
            let text = variables.map(|all| [all.join(&b'\n'), b"\n".into()].concat());
            (format!("Environment used for {job} (must be batch to display)"), text)
        }
    };
    console::print(format!("{title}\n{}\n", "-".repeat(80)))?;
    views::print_file(text.as_deref().unwrap_or(b"NONE\n"))?;
    console::print("\n")
}

/// All that turns an answer into text.
struct Report<'a> {
    settings: &'a Settings,
    window: Window,
    columns: Columns,
}

impl<'a> Report<'a> {
    fn new(settings: &'a Settings, window: Window, variable: Option<String>) -> Result<Self, Exit> {
        if let Some(text) = settings.text.filter(|_| !settings.selection.names_jobs()) {
            let what = if text == Text::Script { "scripts" } else { "environment" };
            return Err(fatal(format_args!(
                "When requesting job {what} you must also request specific jobs with the '-j' option."
            )));
        }
        let given = settings
            .look
            .formats
            .iter()
            .map(String::as_str)
            .chain(settings.presets.iter().copied());
        let mut lists = [Some(given.collect::<Vec<_>>().join(",")), variable].into_iter().flatten();
        let list = lists.find(|list| !list.is_empty()).unwrap_or_else(|| columns::DEFAULT.into());
        let delimiter = settings.delimiter.as_deref().unwrap_or("|");
        let columns =
            Columns::parse(&list, &Vec::from_iter(FIELDS), settings.look.mode, delimiter)?;
        Ok(Self { settings, window, columns })
    }

    fn jobs<'b>(&self, answer: &'b Answer) -> impl Iterator<Item = Job<'b>> {
        let unconverted = self.settings.no_convert.then_some(Units::Original);
        let units = self.settings.fixed_units.or(unconverted).unwrap_or_default();
        let selection = &self.settings.selection;
        let kept = Job::all(answer, units).filter(|job| selection.keeps(job));
        let mut jobs = Vec::from_iter(kept.map(|job| selection.shown(job)));
        jobs.sort_by_key(Job::rank);
        jobs.into_iter()
    }

    fn render(&self, answer: &Answer, lines: &SubmitLines, page: &mut Page) -> io::Result<()> {
        if self.settings.json {
            return self.render_json(answer, page);
        }
        if !self.settings.look.no_header {
            self.columns.headings(page)?;
        }
        let selection = &self.settings.selection;
        for job in self.jobs(answer) {
            let submit_line = lines.get(&job.view.id).map_or(&[][..], Vec::as_slice);
            let own = Row { submit_line, ..Row::of_job(job) };
            if selection.no_steps {
                self.write(Row { usage: None, ..own }, page)?;
                continue;
            }
            let rows = [own].into_iter().chain(Step::all(job).map(Row::of_step));
            rows.filter(|row| selection.wants(&job, row.step.map(|step| step.id())))
                .try_for_each(|row| self.write(row, page))?;
        }
        Ok(())
    }

    fn render_json(&self, answer: &Answer, page: &mut Page) -> io::Result<()> {
        let selection = &self.settings.selection;
        let records = self.jobs(answer).map(|job| {
            let steps = Step::all(job)
                .filter(|step| !selection.no_steps && selection.wants(&job, Some(step.id())));
            let steps = Vec::from_iter(steps.map(|step| self.truncated(Row::of_step(step))));
            json::accounting::job(&self.truncated(Row::of_job(job)), &steps)
        });
        json::write(page, "jobs", records)
    }

    fn write(&self, row: Row, page: &mut Page) -> io::Result<()> {
        let row = self.truncated(row);
        self.columns.row(page, |field| field.value(&row))
    }

    fn truncated<'b>(&self, mut row: Row<'b>) -> Row<'b> {
        if self.settings.truncate {
            let Window { since_ms, until_ms } = self.window;
            let until = until_ms.map_or(row.job.now_ms, |until| until.min(row.job.now_ms));
            let end = row.end_ms.map_or(until, |end| end.min(until));
            row.start_ms = row.start_ms.map(|start| start.max(since_ms.unwrap_or(start)).min(end));
            row.end_ms = Some(end);
        }
        row
    }
}
