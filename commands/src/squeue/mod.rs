//! `squeue`: the jobs that are pending or running.

pub(crate) mod fields;
mod options;
pub(crate) mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery};
use muster_slurm::limits::ARRAY_SIZE;
use muster_slurm::refusal::{Code, refuse};

use self::options::SqueueSettings;
pub(crate) use self::options::command;
use crate::queries::load;
use crate::table::listing::ListingFormat;
use crate::table::{CellValue, FormatField, SortOrder, TableLayout, TableWriter};
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;
use crate::views::target::JobSelector;
use crate::{json, output, queries};

const NAME: &str = "squeue";
const CALL: &str = "slurm_load_jobs";

const DEFAULT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SqueueSettings::default();
    settings.all = queries::sees_hidden();
    let operands = command().parse(&mut settings, args)?;
    settings.take_operands(&operands)?;
    let report = SqueueReport::new(&settings, |name| std::env::var(name).ok())?;
    let (kind, unknown) = match &report.table {
        SqueueTable::Jobs(table) => ("job", &table.layout.unknown),
        SqueueTable::Steps(table) => ("job step", &table.layout.unknown),
    };
    for field in unknown {
        let message = format!("Invalid {kind} format specification: {field}");
        console::complain(NAME, &Exit::error(message));
    }
    let style = output::style(NAME);
    let mut client = BlockingClient::connect()?;
    if let Some(nodes) = &settings.nodes {
        check_nodes(&mut client, nodes)?;
    }
    settings.listing.repeat(|| {
        let answer = load(&mut client, CALL, Subject::Queue(settings.query()))?;
        queries::check_clusters(&settings.listing.clusters, &answer.cluster_name)?;
        if let (Some([id]), []) = (settings.jobs.as_deref(), answer.jobs.as_slice()) {
            check_job(&mut client, id.job)?;
        }
        let mut tasks = DisplayedJob::all(&answer, settings.units).flat_map(DisplayedJob::unfolded);
        if settings.by_task && tasks.nth(ARRAY_SIZE as usize).is_some() {
            return Err(Exit::error(format_args!("--array shows at most {ARRAY_SIZE} rows")));
        }
        output::print(&style, answer.now_ms, |page| report.render(&answer, page))
    })
}

fn check_nodes(client: &mut BlockingClient, nodes: &[String]) -> Result<(), Exit> {
    let cluster = load(client, CALL, Subject::Cluster(ClusterQuery::default()))?;
    let known: BTreeSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
    match nodes.iter().find(|node| !known.contains(node)) {
        Some(node) => Err(Exit::error(format_args!("Invalid node name {node}"))),
        None => Ok(()),
    }
}

/// Fails if the job does not exist. A single id must name a job, whether or not the job passes the
/// other filters.
fn check_job(client: &mut BlockingClient, id: u64) -> Result<(), Exit> {
    if load(client, CALL, JobSelector::whole(id).query())?.jobs.is_empty() {
        return Err(queries::refused_by(CALL, &refuse(Code::InvalidJobId)));
    }
    Ok(())
}

/// The settings, layout and sort order with which an answer is printed.
struct SqueueReport<'a> {
    settings: &'a SqueueSettings,
    table: SqueueTable,
}

enum SqueueTable {
    Jobs(SortedTable<fields::JobGetter>),
    Steps(SortedTable<steps::StepGetter>),
}

struct SortedTable<G: 'static> {
    layout: TableLayout<G>,
    order: SortOrder<G>,
}

impl<G> SortedTable<G> {
    fn new(
        format: &ListingFormat,
        sort: &str,
        fields: &'static [FormatField<G>],
    ) -> Result<Self, Exit> {
        let layout = format.layout(fields)?;
        let order = SortOrder::parse(sort, fields);
        match order.unknown.last() {
            Some(letter) => Err(Exit::error(format_args!("Invalid sort specification: {letter}"))),
            None => Ok(Self { layout, order }),
        }
    }
}

impl<'a> SqueueReport<'a> {
    fn new(
        settings: &'a SqueueSettings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Exit> {
        let (default, sort) = match settings {
            SqueueSettings { steps: true, .. } => (STEPS, "P,i"),
            SqueueSettings { start: true, .. } => (START, "S"),
            _ if settings.listing.long => (LONG, "P,t,-p"),
            _ => (DEFAULT, "P,t,-p"),
        };
        let from_variables = || {
            let variable = |name| variable(name).filter(|format| !format.is_empty());
            let letters = variable("SQUEUE_FORMAT").map(ListingFormat::Letters);
            letters.or_else(|| variable("SQUEUE_FORMAT2").map(ListingFormat::Names))
        };
        let format = settings.listing.format()?;
        let format = format.or_else(|| from_variables().filter(|_| default == DEFAULT));
        let format = format.unwrap_or_else(|| ListingFormat::Letters(default.into()));
        let sort = settings.sort.as_deref().unwrap_or(sort);
        let table = if settings.steps {
            SqueueTable::Steps(SortedTable::new(&format, sort, steps::STEPS)?)
        } else {
            SqueueTable::Jobs(SortedTable::new(&format, sort, fields::JOBS)?)
        };
        Ok(Self { settings, table })
    }

    fn render(&self, answer: &Answer, page: &mut TableWriter) -> io::Result<()> {
        let cluster = &answer.cluster_name;
        match &self.table {
            SqueueTable::Jobs(_) if self.settings.listing.json => {
                json::write(page, "jobs", self.rows(answer).iter().map(json::queue::job))
            }
            SqueueTable::Steps(_) if self.settings.listing.json => {
                json::write(page, "steps", self.steps(answer).iter().map(json::queue::step))
            }
            SqueueTable::Jobs(table) => self.list(table, self.rows(answer), cluster, page),
            SqueueTable::Steps(table) => self.list(table, self.steps(answer), cluster, page),
        }
    }

    fn list<'b, R, G: Fn(&R) -> CellValue<'b>>(
        &self,
        table: &SortedTable<G>,
        mut rows: Vec<R>,
        cluster: &str,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        table.order.sort(&mut rows, |key, row| (key.field.get)(row));
        self.settings.listing.head(page, cluster, &table.layout)?;
        rows.iter().try_for_each(|row| page.row(&table.layout, |get| get(row)))
    }

    fn steps<'b>(&self, answer: &'b Answer) -> Vec<DisplayedStep<'b>> {
        let named = self.settings.jobs.as_deref();
        let all = DisplayedJob::all(answer, self.settings.units).flat_map(DisplayedStep::running);
        all.filter(|step| named.is_none_or(|ids| ids.iter().any(|id| id.covers(step)))).collect()
    }

    fn rows<'b>(&self, answer: &'b Answer) -> Vec<DisplayedJob<'b>> {
        let SqueueSettings { by_partition, by_task, partitions, jobs, units, .. } = self.settings;
        let picks_tasks = jobs.iter().flatten().any(|id| id.tasks.is_some());
        let mut rows = Vec::with_capacity(answer.jobs.len());
        let mut add = |job: DisplayedJob<'b>| match by_task {
            true => rows.extend(job.unfolded()),
            false => rows.push(if picks_tasks { job.with_task_listed() } else { job }),
        };
        for job in DisplayedJob::all(answer, *units) {
            if *by_partition && job.is_pending() {
                let own = job.spec.partitions.iter();
                let shown = own.filter(|name| partitions.as_ref().is_none_or(|p| p.contains(name)));
                shown.for_each(|name| add(DisplayedJob { listed_under: Some(name), ..job }));
            } else {
                add(job);
            }
        }
        rows.sort_by_key(DisplayedJob::rank);
        rows
    }
}
