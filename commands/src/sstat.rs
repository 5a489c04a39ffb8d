//! `sstat`: what running steps have used so far, as their nodes measure it.

use std::ffi::OsString;
use std::process::ExitCode;

use futures_util::{StreamExt, stream};
use muster_client::console::Exit;
use muster_client::{AgentStub, ClusterConnection, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, LiveUsage, QueueQuery};

use crate::accounting::columns;
use crate::accounting::columns::{AccountingColumns, ColumnOptions};
use crate::accounting::fields::{AccountingField, FIELDS, step};
use crate::accounting::memory::ResidentMemory;
use crate::accounting::row::{AccountingRow, combined_usage};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, parts, set};
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;
use crate::views::target;
use crate::views::target::JobSelector;
use crate::{output, queries};

const NAME: &str = "sstat";
const CALL: &str = "sstat:";
/// How many nodes are asked at a time.
const FAN_OUT: usize = 32;

const DEFAULT: &str = "JobID,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,\
    MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,\
    NTasks,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ConsumedEnergy,MaxDiskRead,\
    MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,\
    AveDiskWrite,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,\
    TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutAve,TRESUsageOutMax,\
    TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutMin,TRESUsageOutMinNode,TRESUsageOutMinTask,\
    TRESUsageOutTot";

static NODELIST: AccountingField = step("Nodelist", 20, |row| row.nodes());

/// The fields of `sstat`. All but `Nodelist` are shared with `sacct`.
pub(crate) fn fields() -> Vec<&'static AccountingField> {
    let names = DEFAULT.split(',').chain(["AllocTRES", "ConsumedEnergyRaw", "ReqCPUFreq"]);
    let is_shared = |field: &&AccountingField| names.clone().any(|name| name == field.name);
    let mut fields = Vec::from_iter(FIELDS.iter().filter(is_shared).chain([&NODELIST]));
    fields.sort_by_key(|field| field.name.to_ascii_lowercase());
    fields
}

#[derive(Default)]
pub(crate) struct SstatSettings {
    targets: Vec<JobSelector>,
    all_steps: bool,
    column_options: ColumnOptions,
    units: MemoryUnits,
}

parts!(SstatSettings { column_options: ColumnOptions });

pub(crate) fn command() -> CommandSyntax<SstatSettings> {
    type O = Opt<SstatSettings>;
    let mut options = vec![
        O::value("jobs", "JOB[.STEP],...")
            .short('j')
            .does("These steps; a job stands for its first", |s, v| s.take_list(v)),
        O::flag("allsteps")
            .short('a')
            .does("A job stands for all its steps", |s, _| set(&mut s.all_steps, true)),
        O::flag("helpformat").short('e').does("List the fields", |_, _| {
            console::print(columns::names(&fields())).and(Err(Exit::silent(0)))
        }),
        O::flag("noconvert")
            .does("Memory in bytes", |s, _| set(&mut s.units, MemoryUnits::Original)),
        O::flag("verbose").short('v').ignored(),
        O::flag("pidformat").short('i'),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ];
    options.extend(ColumnOptions::options());
    CommandSyntax {
        name: NAME,
        operands: "[JOB[.STEP],...]",
        summary: "Show the CPU time and memory that running steps have used so far.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SstatSettings {
    fn take_list(&mut self, list: OptionValue) -> Result<(), Exit> {
        for text in target::split(&list.text()).filter(|text| !text.is_empty()) {
            let bad =
                || Exit::silent(1).and_named(format_args!("fatal: Bad job/step specified: {text}"));
            self.targets.push(JobSelector::parse(text).ok_or_else(bad)?);
        }
        Ok(())
    }

    /// The running steps that `target` selects, or the error to print if there are none.
    fn steps<'a>(
        &self,
        answer: &'a Answer,
        target: &JobSelector,
    ) -> Result<Vec<DisplayedStep<'a>>, Exit> {
        let running = DisplayedJob::all(answer, self.units).flat_map(DisplayedStep::running);
        let mut steps = Vec::from_iter(running.filter(|step| target.covers(step)));
        steps.sort_by_key(|step| (step.job.rank(), step.id()));
        if !self.all_steps {
            steps.dedup_by_key(|step| step.job.view.id);
        }
        let job = JobSelector { step: None, ..target.clone() };
        match target.step {
            _ if !steps.is_empty() => Ok(steps),
            _ if !answer.jobs.iter().any(|it| job.names(it)) => {
                Err(Exit::error(format_args!("couldn't get steps for job {job}")))
            }
            Some(step) => Err(Exit::error(format_args!("StepId={job}.{step} not found running."))),
            None => Err(Exit::error(format_args!("no steps running for job {job}"))),
        }
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

/// As in Slurm, a step that cannot be measured is reported and does not change the exit status.
async fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SstatSettings::default();
    for operand in command().parse(&mut settings, args)? {
        settings.take_list(OptionValue::new("jobs", Some(&operand)))?;
    }
    if settings.targets.is_empty() {
        return Err(Exit::error("You didn't give me any jobs to stat."));
    }
    let list = Some(settings.column_options.formats.join(",")).filter(|list| !list.is_empty());
    let columns = AccountingColumns::parse(
        list.as_deref().unwrap_or(DEFAULT),
        &fields(),
        settings.column_options.mode,
        "|",
    )?;
    let mut connection = ClusterConnection::find()?;
    let filter = target::filter(&settings.targets);
    let query = QueueQuery { filter: Some(filter), steps: true, ..QueueQuery::default() };
    let answer = queries::loaded(CALL, connection.read(Subject::Queue(query)).await)?;
    let style = output::style(NAME);
    let stub = connection.reconnecting_stub();
    if !settings.column_options.no_header {
        output::print(&style, answer.now_ms, |page| columns.headings(page))?;
    }
    for target in &settings.targets {
        let steps =
            settings.steps(&answer, target).inspect_err(|exit| console::complain(NAME, exit));
        for step in steps.unwrap_or_default() {
            match measure(&stub, step).await {
                Ok(row) => output::print(&style, answer.now_ms, |page| {
                    columns.row(page, |field| field.value(&row))
                })?,
                Err(exit) => console::complain(NAME, &exit),
            }
        }
    }
    Ok(())
}

async fn measure<'a>(stub: &AgentStub, step: DisplayedStep<'a>) -> Result<AccountingRow<'a>, Exit> {
    let job = step.job.view;
    let of_script = step.job.batch_host().filter(|_| step.view.is_none()).map(|node| (node, 0));
    let mut answers = stream::iter(step.nodes_left().chain(of_script))
        .map(async |(node, index)| (node, index, queries::measure(stub.clone(), node, step).await))
        .buffered(FAN_OUT);
    let tasks = step.tasks_left();
    let mut row = AccountingRow::of_step(step);
    while let Some((node, index, answer)) = answers.next().await {
        let failed = |cause| {
            Exit::error(format_args!(
                "cannot measure StepId={}.{} on {node}: {cause}",
                job.id,
                step.id()
            ))
        };
        let Some(LiveUsage { usage: Some(usage), memory_bytes, .. }) = answer.map_err(failed)?
        else {
            continue;
        };
        row.usage = Some(combined_usage(row.usage.unwrap_or_default(), usage));
        // As in Slurm, the sum and the mean of a running step are of the memory in use now.
        let peak = ResidentMemory::of(usage, step.tasks(), true);
        let here = ResidentMemory {
            max_node: Some(index),
            total_bytes: Some(memory_bytes),
            tasks,
            ..peak
        };
        row.rss = Some(row.rss.map_or(here, |so_far| so_far.and(here)));
    }
    Ok(row)
}
