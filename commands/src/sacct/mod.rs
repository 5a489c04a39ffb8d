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
use serde_json::Value as Json;

pub(crate) use self::options::command;
use self::options::{PayloadText, SacctSettings, fatal};
use self::select::SacctTimeWindow;
use crate::accounting::columns::AccountingColumns;
use crate::accounting::fields::FIELDS;
use crate::accounting::qos_ids::QosIds;
use crate::accounting::row::AccountingRow;
use crate::host::{users, zone};
use crate::json::TresIds;
use crate::table::{MemoryUnits, TableWriter};
use crate::views::job::DisplayedJob;
use crate::views::step::{DisplayedStep, SlurmStepId};
use crate::{json, output, queries};

const NAME: &str = "sacct";
const CALL: &str = "sacct:";

/// The command that made each job, and each of its steps.
type SubmitLines = BTreeMap<(u64, Option<SlurmStepId>), Vec<u8>>;

/// Under `--json`, each job's command line costs a query, so a longer list goes without them.
const JSON_SUBMIT_LINES: usize = 100;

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
    let report = SacctReport::at_present(&settings, std::env::var("SACCT_FORMAT").ok())?;
    let mut client = BlockingClient::connect()?;
    let caller = users::current_uid();
    let answer = report.history(&mut client, caller)?;
    if let Some(text) = settings.text {
        let mut jobs = report.jobs(&answer).filter(|job| !job.view.is_later_record);
        return jobs.try_for_each(|job| print_text(&mut client, job.view.id, text));
    }
    if answer.jobs.iter().any(|job| job.imported)
        && !report.columns.has("Flags")
        && report.jobs(&answer).any(|job| job.view.imported)
    {
        console::advise(NAME, "some of these jobs were imported; the field Flags says which");
    }
    let details = report.details(&mut client, &answer, caller)?;
    output::print(&output::style(NAME), answer.now_ms, |page| match settings.json {
        true => json::write(page, &answer, json::plain("jobs"), report.records(&answer, &details)),
        false => report.render(&answer, &details, page),
    })
}

/// Passes the records that `sacct --json OPTIONS` would give `caller` to `take`.
pub(crate) fn records<T>(
    client: &mut BlockingClient,
    caller: u32,
    options: &[OsString],
    take: impl FnOnce(&mut dyn Iterator<Item = Json>) -> T,
) -> Result<T, Exit> {
    let mut settings = SacctSettings { json: true, ..SacctSettings::default() };
    command().apply_words(&mut settings, options)?;
    let report = SacctReport::at_present(&settings, None)?;
    let answer = report.history(client, caller)?;
    let details = report.details(client, &answer, caller)?;
    Ok(take(&mut report.records(&answer, &details)))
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

/// What a report shows that the history's answer lacks. A part that is not shown is left empty.
#[derive(Default)]
struct SacctDetails {
    lines: SubmitLines,
    tres_ids: TresIds,
    qos_ids: QosIds,
}

/// The settings, time window and columns with which an answer is printed.
struct SacctReport<'a> {
    settings: &'a SacctSettings,
    window: SacctTimeWindow,
    columns: AccountingColumns,
}

impl<'a> SacctReport<'a> {
    /// `variable` is the value of `SACCT_FORMAT`.
    fn at_present(settings: &'a SacctSettings, variable: Option<String>) -> Result<Self, Exit> {
        let now = muster_client::now().to_zoned_datetime(zone::local());
        Self::new(settings, settings.selection.window(&now)?, variable)
    }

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

    fn history(&self, client: &mut BlockingClient, caller: u32) -> Result<Answer, Exit> {
        let query = self.settings.selection.query(self.window, caller);
        let mut answer = queries::load(client, CALL, Subject::History(query))?;
        if answer.jobs.iter().any(|job| !job.losses.is_empty()) {
            let records = |job| self.settings.selection.records(job, self.window);
            answer.jobs = answer.jobs.into_iter().flat_map(records).collect();
        }
        Ok(answer)
    }

    fn details(
        &self,
        client: &mut BlockingClient,
        answer: &Answer,
        caller: u32,
    ) -> Result<SacctDetails, Exit> {
        let lines = self.submit_lines(client, answer, caller)?;
        let mut details = SacctDetails { lines, ..SacctDetails::default() };
        if self.settings.json {
            let cluster = queries::load(client, CALL, Subject::Cluster(<_>::default()))?;
            details.tres_ids = TresIds::of(&cluster);
        } else if self.columns.has("QOSRAW") {
            let accounts = queries::load(client, CALL, Subject::Directory(<_>::default()))?;
            details.qos_ids = QosIds::of(&accounts.directory.unwrap_or_default().into());
        }
        Ok(details)
    }

    fn jobs<'b>(&self, answer: &'b Answer) -> impl Iterator<Item = DisplayedJob<'b>> {
        let unconverted = self.settings.no_convert.then_some(MemoryUnits::Original);
        let units = self.settings.fixed_units.or(unconverted).unwrap_or_default();
        let selection = &self.settings.selection;
        let kept = DisplayedJob::all(answer, units).filter(|job| selection.keeps(job));
        let mut jobs = Vec::from_iter(kept.map(|job| selection.shown(job)));
        jobs.sort_by_key(DisplayedJob::rank);
        let SacctSettings { by_task, expands_patterns, .. } = *self.settings;
        jobs.into_iter().flat_map(move |job| {
            let job = DisplayedJob { expands_patterns, ..job };
            let tasks = by_task.then(|| job.unfolded()).into_iter().flatten();
            tasks.chain((!by_task).then_some(job))
        })
    }

    /// Reading another user's command line is logged, so `--json` gives only the caller's own.
    fn submit_lines(
        &self,
        client: &mut BlockingClient,
        answer: &Answer,
        caller: u32,
    ) -> Result<SubmitLines, Exit> {
        let is_named = !self.settings.json && self.columns.has("SubmitLine");
        let comes_along = self.settings.json && answer.jobs.len() <= JSON_SUBMIT_LINES;
        let is_wanted = |job: &DisplayedJob| is_named || comes_along && job.owner.uid == caller;
        let mut lines = SubmitLines::new();
        for DisplayedJob { view, .. } in
            DisplayedJob::all(answer, MemoryUnits::Fitting).filter(is_wanted)
        {
            let payload = match is_named {
                true => payload(client, view.id, Part::Invocation)?,
                false => client.read(Subject::Payload(view.id))?.payload,
            };
            let invocation = payload.and_then(|payload| payload.invocation);
            lines.insert((view.id, None), invocation.unwrap_or_default().command_line.join(&b' '));
            if is_named && !view.steps.is_empty() {
                let steps = client.read(Subject::StepCommands(view.id))?.step_commands.into_iter();
                lines.extend(
                    steps.map(|(id, line)| {
                        ((view.id, Some(SlurmStepId::Numbered(id))), line.into())
                    }),
                );
            }
        }
        Ok(lines)
    }

    fn render(
        &self,
        answer: &Answer,
        SacctDetails { lines, qos_ids, .. }: &SacctDetails,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        if !self.settings.column_options.no_header {
            self.columns.headings(page)?;
        }
        let selection = &self.settings.selection;
        for job in self.jobs(answer) {
            let qos_id = qos_ids.id(&job.spec.qos);
            let own = with_line(AccountingRow { qos_id, ..AccountingRow::of_job(job) }, lines);
            if selection.no_steps {
                self.write(AccountingRow { usage: None, ..own }, page)?;
                continue;
            }
            let rows = [own].into_iter().chain(
                DisplayedStep::all(job).map(|it| with_line(AccountingRow::of_step(it), lines)),
            );
            rows.filter(|row| selection.wants(&job, row.step.map(|step| step.id())))
                .try_for_each(|row| self.write(row, page))?;
        }
        Ok(())
    }

    fn records<'b>(
        &'b self,
        answer: &'b Answer,
        SacctDetails { lines, tres_ids, .. }: &'b SacctDetails,
    ) -> impl Iterator<Item = Json> {
        let selection = &self.settings.selection;
        self.jobs(answer).map(move |job| {
            let steps = DisplayedStep::all(job)
                .filter(|step| !selection.no_steps && selection.wants(&job, Some(step.id())));
            let steps =
                Vec::from_iter(steps.map(|step| self.truncated(AccountingRow::of_step(step))));
            let own = with_line(AccountingRow::of_job(job), lines);
            json::accounting::job(&self.truncated(own), &steps, tres_ids)
        })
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

fn with_line<'a>(row: AccountingRow<'a>, lines: &'a SubmitLines) -> AccountingRow<'a> {
    let line = lines.get(&(row.job.view.id, row.step.map(|step| step.id())));
    AccountingRow { submit_line: line.map_or(&[], Vec::as_slice), ..row }
}
