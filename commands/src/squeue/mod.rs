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
use muster_proto::v1::{Answer, ClusterQuery, QueueQuery};
use muster_slurm::limits::ARRAY_SIZE;
use muster_slurm::refusal::{Code, refuse};

use self::options::SqueueSettings;
pub(crate) use self::options::command;
use crate::host::users;
use crate::json::queue::JobRecords;
use crate::queries::load;
use crate::table::listing::ListingFormat;
use crate::table::{FormatField, SortOrder, SortedLines, TableLayout, TableWriter, TimeStyle};
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;
use crate::views::target::JobSelector;
use crate::{json, output, queries};

const NAME: &str = "squeue";
const CALL: &str = "slurm_load_jobs";

const DEFAULT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STATES: &str = "%.18i %.2t";
const STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SqueueSettings::default();
    settings.all = queries::sees_hidden();
    let operands = command().parse(&mut settings, args)?;
    settings.take_operands(&operands)?;
    let mut report = SqueueReport::new(&settings, |name| std::env::var(name).ok())?;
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
    if settings.nodes.is_some() || settings.by_partition || report.needs_nodes() {
        report.cluster = load(&mut client, CALL, Subject::Cluster(ClusterQuery::default()))?;
        check_nodes(&report.cluster, settings.nodes.as_deref().unwrap_or_default())?;
    }
    settings.listing.repeat(|| {
        let query = QueueQuery { brief: report.is_brief(), ..settings.query() };
        let take = |listed: &mut ListedJobs, page: &mut Answer| report.take(listed, page, &style);
        let mut listed = ListedJobs::default();
        let read = client.read_jobs(Subject::Queue(query), take).map(|(answer, taken)| {
            listed = taken;
            answer
        });
        let answer = queries::loaded(CALL, read)?;
        queries::check_clusters(&settings.listing.clusters, &answer.cluster_name)?;
        if let (Some([id]), false) = (settings.jobs.as_deref(), listed.has_any) {
            check_job(&mut client, id.job)?;
        }
        if listed.has_imported {
            console::advise(NAME, "some of these jobs were imported; `sacct -o Flags` says which");
        }
        if listed.tasks > ARRAY_SIZE as usize {
            return Err(Exit::error(format_args!("--array shows at most {ARRAY_SIZE} rows")));
        }
        output::print(&style, answer.now_ms, |page| report.render(&answer, listed.lines, page))
    })
}

fn check_nodes(cluster: &Answer, nodes: &[String]) -> Result<(), Exit> {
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
    /// The configuration and the nodes, if the listing needs them.
    cluster: Answer,
}

/// What is kept of the pages that have arrived.
#[derive(Default)]
struct ListedJobs {
    has_any: bool,
    has_imported: bool,
    /// How many rows `--array` makes. The count stops once it is past the limit.
    tasks: usize,
    lines: SortedLines,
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
            SqueueSettings { only_state: true, .. } => (STATES, "P,t,-p"),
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
        Ok(Self { settings, table, cluster: Answer::default() })
    }

    fn needs_nodes(&self) -> bool {
        self.settings.listing.json && !self.settings.only_state && !self.settings.steps
    }

    /// Whether a brief answer has all that the table shows and sorts by.
    fn is_brief(&self) -> bool {
        let SqueueTable::Jobs(SortedTable { layout, order }) = &self.table else { return false };
        let shown = layout.columns.iter().map(|column| column.field);
        let mut used = shown.chain(order.keys.iter().map(|key| key.field));
        !self.settings.listing.json
            && used.all(|field| field.letter.is_some_and(|letter| fields::BRIEF.contains(letter)))
    }

    /// Turns a page's jobs into lines, for a table of jobs. Other listings need the whole answer.
    fn take(&self, listed: &mut ListedJobs, page: &mut Answer, style: &TimeStyle) {
        listed.has_any |= !page.jobs.is_empty();
        listed.has_imported |= page.jobs.iter().any(|job| job.imported);
        if self.settings.by_task {
            let tasks =
                DisplayedJob::all(page, self.settings.units).flat_map(DisplayedJob::unfolded);
            listed.tasks += tasks.take(ARRAY_SIZE as usize + 1 - listed.tasks).count();
        }
        if listed.tasks > ARRAY_SIZE as usize {
            page.jobs.clear();
        }
        if let (SqueueTable::Jobs(table), false) = (&self.table, self.settings.listing.json) {
            let table = (&table.layout, &table.order);
            self.each_row(page, |row| {
                listed.lines.add(table, (style, page.now_ms), row.rank(), |get| get(&row));
            });
            page.jobs.clear();
        }
    }

    fn render(
        &self,
        answer: &Answer,
        lines: SortedLines,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        let listing = &self.settings.listing;
        match &self.table {
            SqueueTable::Jobs(_) if listing.json => {
                let mut rows = Vec::new();
                self.each_row(answer, |row| rows.push(row));
                rows.sort_by_key(DisplayedJob::rank);
                if self.settings.only_state {
                    let records = rows.iter().map(json::queue::state);
                    return json::write(page, answer, json::plain("jobs"), records);
                }
                let records = JobRecords::new(&self.cluster);
                json::write(page, answer, json::JOBS, rows.iter().map(|job| records.job(job)))
            }
            SqueueTable::Steps(_) if listing.json => json::write(
                page,
                answer,
                json::STEPS,
                self.steps(answer).iter().map(json::queue::step),
            ),
            SqueueTable::Jobs(table) => {
                listing.head(page, &answer.cluster_name, &table.layout)?;
                lines.write(&table.order, page)
            }
            SqueueTable::Steps(table) => {
                let mut rows = self.steps(answer);
                table.order.sort(&mut rows, |key, row| (key.field.get)(row));
                listing.head(page, &answer.cluster_name, &table.layout)?;
                rows.iter().try_for_each(|row| page.row(&table.layout, |get| get(row)))
            }
        }
    }

    fn steps<'b>(&self, answer: &'b Answer) -> Vec<DisplayedStep<'b>> {
        let named = self.settings.jobs.as_deref();
        let all = DisplayedJob::all(answer, self.settings.units).flat_map(DisplayedStep::running);
        all.filter(|step| named.is_none_or(|ids| ids.iter().any(|id| id.covers(step)))).collect()
    }

    fn each_row<'b>(&self, answer: &'b Answer, mut visit: impl FnMut(DisplayedJob<'b>)) {
        let SqueueSettings { by_partition, by_task, partitions, jobs, units, .. } = self.settings;
        let picks_tasks = jobs.iter().flatten().any(|id| id.tasks.is_some());
        let mut add = |job: DisplayedJob<'b>| match by_task {
            true => job.unfolded().for_each(&mut visit),
            false => visit(if picks_tasks { job.with_task_listed() } else { job }),
        };
        let hidden_owner = self.settings.not_mine.then(users::current_uid);
        let under = |job: DisplayedJob<'b>, name: &'b str| {
            let mut all = self.cluster.config.iter().flat_map(|config| &config.partitions);
            let tier = all.find(|it| it.name == name).map_or(0, |it| it.priority_tier);
            DisplayedJob { listed_under: Some(name), tier: tier.saturating_add(1), ..job }
        };
        for job in DisplayedJob::all(answer, *units).filter(|it| Some(it.owner.uid) != hidden_owner)
        {
            let job = DisplayedJob { expands_patterns: self.settings.expands_patterns, ..job };
            if *by_partition {
                let given = job.view.allocation.iter().map(|it| &it.partition);
                let own = given
                    .chain(job.spec.partitions.iter().filter(|_| job.view.allocation.is_none()));
                let shown = own.filter(|name| partitions.as_ref().is_none_or(|p| p.contains(name)));
                shown.for_each(|name| add(under(job, name)));
            } else {
                add(job);
            }
        }
    }
}
