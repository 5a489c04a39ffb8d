//! `sacct`: jobs past and present, and what they used.

mod options;
mod select;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Payload};
use muster_slurm::refusal::Code;

pub(crate) use self::options::command;
use self::options::{PayloadText, SacctSettings, fatal};
use self::select::SacctTimeWindow;
use crate::accounting::columns::AccountingColumns;
use crate::accounting::fields::FIELDS;
use crate::accounting::row::AccountingRow;
use crate::host::users;
use crate::table::{MemoryUnits, TableWriter};
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;
use crate::{json, output, queries};

const NAME: &str = "sacct";
const CALL: &str = "sacct:";

/// The command that submitted each job.
type SubmitLines = BTreeMap<u64, Vec<u8>>;

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SacctSettings::default();
    let operands = command().parse(&mut settings, args)?;
    if !operands.is_empty() {
        let unknown = |exit: Exit, word: &OsString| exit.and_error(format!(" {}", word.display()));
        return Err(operands.iter().fold(Exit::error("Unknown arguments:"), unknown));
    }
    let style = output::style(NAME);
    let window =
        settings.selection.window(&muster_client::now().to_zoned_datetime(style.zone.clone()))?;
    let report = SacctReport::new(&settings, window, std::env::var("SACCT_FORMAT").ok())?;
    let mut client = BlockingClient::connect()?;
    let query = settings.selection.query(window, users::current_uid());
    let answer = queries::load(&mut client, CALL, Subject::History(query))?;
    if let Some(text) = settings.text {
        return report.jobs(&answer).try_for_each(|job| print_text(&mut client, job.view.id, text));
    }
    let mut lines = SubmitLines::new();
    for job in report.jobs(&answer).filter(|_| report.columns.has("SubmitLine")) {
        let payload = payload(&mut client, job.view.id, Part::Invocation)?;
        let invocation = payload.and_then(|payload| payload.invocation);
        lines.insert(job.view.id, invocation.unwrap_or_default().command_line.join(&b' '));
    }
    output::print(&style, answer.now_ms, |page| report.render(&answer, &lines, page))
}

/// Loads a job's payload. Gives `None` for another user's job, and if the wanted part has been
/// erased.
fn payload(client: &mut BlockingClient, job: u64, part: Part) -> Result<Option<Payload>, Exit> {
    let answer = client.read(Subject::Payload(job))?;
    match answer.refused {
        _ if answer.erased().any(|erased| erased == part) => {
            let part = part.as_str_name().to_lowercase();
            console::advise(NAME, format_args!("the {part} of job {job} has been erased"));
            Ok(None)
        }
        Some(refused) if refused.code() != Code::AccessDenied => {
            Err(queries::refused_by(CALL, &refused))
        }
        _ => Ok(answer.payload),
    }
}

fn print_text(client: &mut BlockingClient, job: u64, text: PayloadText) -> Result<(), Exit> {
    let (title, text) = match text {
        PayloadText::Script => {
            let payload = payload(client, job, Part::Script)?;
            (format!("Batch Script for {job}"), payload.map(|p| p.script.to_vec()))
        }
        PayloadText::Environment => {
            let payload = payload(client, job, Part::Environment)?;
            let variables = payload.and_then(|p| p.environment).map(|e| e.variables);
            let text = variables.map(|all| [all.join(&b'\n'), b"\n".into()].concat());
            (format!("Environment used for {job} (must be batch to display)"), text)
        }
    };
    console::print(format!("{title}\n{}\n", "-".repeat(80)))?;
    output::print_file(text.as_deref().unwrap_or(b"NONE\n"))?;
    console::print("\n")
}

/// The settings, time window and columns with which an answer is printed.
struct SacctReport<'a> {
    settings: &'a SacctSettings,
    window: SacctTimeWindow,
    columns: AccountingColumns,
}

impl<'a> SacctReport<'a> {
    fn new(
        settings: &'a SacctSettings,
        window: SacctTimeWindow,
        variable: Option<String>,
    ) -> Result<Self, Exit> {
        if let Some(text) = settings.text.filter(|_| !settings.selection.names_jobs()) {
            let what = if text == PayloadText::Script { "scripts" } else { "environment" };
            return Err(fatal(format_args!(
                "When requesting job {what} you must also request specific jobs with the '-j' option."
            )));
        }
        let given = settings
            .column_options
            .formats
            .iter()
            .map(String::as_str)
            .chain(settings.presets.iter().copied());
        let mut lists = [Some(given.collect::<Vec<_>>().join(",")), variable].into_iter().flatten();
        let list = lists.find(|list| !list.is_empty()).unwrap_or_else(|| options::DEFAULT.into());
        let delimiter = settings.delimiter.as_deref().unwrap_or("|");
        let columns = AccountingColumns::parse(
            &list,
            &Vec::from_iter(FIELDS),
            settings.column_options.mode,
            delimiter,
        )?;
        Ok(Self { settings, window, columns })
    }

    fn jobs<'b>(&self, answer: &'b Answer) -> impl Iterator<Item = DisplayedJob<'b>> {
        let unconverted = self.settings.no_convert.then_some(MemoryUnits::Original);
        let units = self.settings.fixed_units.or(unconverted).unwrap_or_default();
        let selection = &self.settings.selection;
        let kept = DisplayedJob::all(answer, units).filter(|job| selection.keeps(job));
        let mut jobs = Vec::from_iter(kept.map(|job| selection.shown(job)));
        jobs.sort_by_key(DisplayedJob::rank);
        jobs.into_iter()
    }

    fn render(
        &self,
        answer: &Answer,
        lines: &SubmitLines,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        if self.settings.json {
            return self.render_json(answer, page);
        }
        if !self.settings.column_options.no_header {
            self.columns.headings(page)?;
        }
        let selection = &self.settings.selection;
        for job in self.jobs(answer) {
            let submit_line = lines.get(&job.view.id).map_or(&[][..], Vec::as_slice);
            let own = AccountingRow { submit_line, ..AccountingRow::of_job(job) };
            if selection.no_steps {
                self.write(AccountingRow { usage: None, ..own }, page)?;
                continue;
            }
            let rows = [own].into_iter().chain(DisplayedStep::all(job).map(AccountingRow::of_step));
            rows.filter(|row| selection.wants(&job, row.step.map(|step| step.id())))
                .try_for_each(|row| self.write(row, page))?;
        }
        Ok(())
    }

    fn render_json(&self, answer: &Answer, page: &mut TableWriter) -> io::Result<()> {
        let selection = &self.settings.selection;
        let records = self.jobs(answer).map(|job| {
            let steps = DisplayedStep::all(job)
                .filter(|step| !selection.no_steps && selection.wants(&job, Some(step.id())));
            let steps =
                Vec::from_iter(steps.map(|step| self.truncated(AccountingRow::of_step(step))));
            json::accounting::job(&self.truncated(AccountingRow::of_job(job)), &steps)
        });
        json::write(page, "jobs", records)
    }

    fn write(&self, row: AccountingRow, page: &mut TableWriter) -> io::Result<()> {
        let row = self.truncated(row);
        self.columns.row(page, |field| field.value(&row))
    }

    fn truncated<'b>(&self, mut row: AccountingRow<'b>) -> AccountingRow<'b> {
        if self.settings.truncate {
            let SacctTimeWindow { since_ms, until_ms } = self.window;
            let until = until_ms.map_or(row.job.now_ms, |until| until.min(row.job.now_ms));
            let end = row.end_ms.map_or(until, |end| end.min(until));
            row.start_ms = row.start_ms.map(|start| start.max(since_ms.unwrap_or(start)).min(end));
            row.end_ms = Some(end);
        }
        row
    }
}
