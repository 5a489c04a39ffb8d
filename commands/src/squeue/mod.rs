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
use muster_client::{Client, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery};
use muster_slurm::limits::ARRAY_SIZE;
use muster_slurm::refusal::{Code, refuse};

use self::options::Settings;
pub(crate) use self::options::command;
use crate::json;
use crate::table::{Field, Layout, Order, Page, Value};
use crate::views::job::Job;
use crate::views::listing::Format;
use crate::views::step::Step;
use crate::views::target::Target;
use crate::views::{self, load};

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
    let mut settings = Settings::default();
    settings.all = views::sees_hidden();
    let operands = command().parse(&mut settings, args)?;
    settings.take_operands(&operands)?;
    let report = Report::new(&settings, |name| std::env::var(name).ok())?;
    let (kind, unknown) = match &report.table {
        Tables::Jobs(table) => ("job", &table.layout.unknown),
        Tables::Steps(table) => ("job step", &table.layout.unknown),
    };
    for field in unknown {
        let message = format!("Invalid {kind} format specification: {field}");
        console::complain(NAME, &Exit::error(message));
    }
    let style = views::style(NAME);
    let mut client = Client::connect()?;
    if let Some(nodes) = &settings.nodes {
        check_nodes(&mut client, nodes)?;
    }
    settings.listing.repeat(|| {
        let answer = load(&mut client, CALL, Subject::Queue(settings.query()))?;
        views::check_clusters(&settings.listing.clusters, &answer.cluster_name)?;
        if let (Some([id]), []) = (settings.jobs.as_deref(), answer.jobs.as_slice()) {
            check_job(&mut client, id.job)?;
        }
        let mut tasks = Job::all(&answer, settings.units).flat_map(Job::unfolded);
        if settings.by_task && tasks.nth(ARRAY_SIZE as usize).is_some() {
            return Err(Exit::error(format_args!("--array shows at most {ARRAY_SIZE} rows")));
        }
        views::print(&style, answer.now_ms, |page| report.render(&answer, page))
    })
}

fn check_nodes(client: &mut Client, nodes: &[String]) -> Result<(), Exit> {
    let cluster = load(client, CALL, Subject::Cluster(ClusterQuery::default()))?;
    let known: BTreeSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
    match nodes.iter().find(|node| !known.contains(node)) {
        Some(node) => Err(Exit::error(format_args!("Invalid node name {node}"))),
        None => Ok(()),
    }
}

/// One job that is asked for by itself must exist, whether or not it passes the other filters.
fn check_job(client: &mut Client, id: u64) -> Result<(), Exit> {
    if load(client, CALL, Target::whole(id).query())?.jobs.is_empty() {
        return Err(views::refused_by(CALL, &refuse(Code::InvalidJobId)));
    }
    Ok(())
}

/// All that turns an answer into text.
struct Report<'a> {
    settings: &'a Settings,
    table: Tables,
}

enum Tables {
    Jobs(Table<fields::Get>),
    Steps(Table<steps::Get>),
}

struct Table<G: 'static> {
    layout: Layout<G>,
    order: Order<G>,
}

impl<G> Table<G> {
    fn new(format: &Format, sort: &str, fields: &'static [Field<G>]) -> Result<Self, Exit> {
        let (layout, order) = (format.layout(fields)?, Order::parse(sort, fields));
        match order.unknown.last() {
            Some(letter) => Err(Exit::error(format_args!("Invalid sort specification: {letter}"))),
            None => Ok(Self { layout, order }),
        }
    }
}

impl<'a> Report<'a> {
    fn new(
        settings: &'a Settings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Exit> {
        let (default, sort) = match settings {
            Settings { steps: true, .. } => (STEPS, "P,i"),
            Settings { start: true, .. } => (START, "S"),
            _ if settings.listing.long => (LONG, "P,t,-p"),
            _ => (DEFAULT, "P,t,-p"),
        };
        let from_variables = || {
            let variable = |name| variable(name).filter(|format| !format.is_empty());
            let letters = variable("SQUEUE_FORMAT").map(Format::Letters);
            letters.or_else(|| variable("SQUEUE_FORMAT2").map(Format::Names))
        };
        let format = settings.listing.format()?;
        let format = format.or_else(|| from_variables().filter(|_| default == DEFAULT));
        let format = format.unwrap_or_else(|| Format::Letters(default.into()));
        let sort = settings.sort.as_deref().unwrap_or(sort);
        let table = if settings.steps {
            Tables::Steps(Table::new(&format, sort, steps::STEPS)?)
        } else {
            Tables::Jobs(Table::new(&format, sort, fields::JOBS)?)
        };
        Ok(Self { settings, table })
    }

    fn render(&self, answer: &Answer, page: &mut Page) -> io::Result<()> {
        let cluster = &answer.cluster_name;
        match &self.table {
            Tables::Jobs(_) if self.settings.listing.json => {
                json::write(page, "jobs", self.rows(answer).iter().map(json::queue::job))
            }
            Tables::Steps(_) if self.settings.listing.json => {
                json::write(page, "steps", self.steps(answer).iter().map(json::queue::step))
            }
            Tables::Jobs(table) => self.list(table, self.rows(answer), cluster, page),
            Tables::Steps(table) => self.list(table, self.steps(answer), cluster, page),
        }
    }

    fn list<'b, R, G: Fn(&R) -> Value<'b>>(
        &self,
        table: &Table<G>,
        mut rows: Vec<R>,
        cluster: &str,
        page: &mut Page,
    ) -> io::Result<()> {
        table.order.sort(&mut rows, |key, row| (key.field.get)(row));
        self.settings.listing.head(page, cluster, &table.layout)?;
        rows.iter().try_for_each(|row| page.row(&table.layout, |get| get(row)))
    }

    fn steps<'b>(&self, answer: &'b Answer) -> Vec<Step<'b>> {
        let named = self.settings.jobs.as_deref();
        let all = Job::all(answer, self.settings.units).flat_map(Step::running);
        all.filter(|step| named.is_none_or(|ids| ids.iter().any(|id| id.covers(step)))).collect()
    }

    fn rows<'b>(&self, answer: &'b Answer) -> Vec<Job<'b>> {
        let Settings { by_partition, by_task, partitions, jobs, units, .. } = self.settings;
        let picks_tasks = jobs.iter().flatten().any(|id| id.tasks.is_some());
        let mut rows = Vec::with_capacity(answer.jobs.len());
        let mut add = |job: Job<'b>| match by_task {
            true => rows.extend(job.unfolded()),
            false => rows.push(if picks_tasks { job.picked() } else { job }),
        };
        for job in Job::all(answer, *units) {
            if *by_partition && job.is_pending() {
                let own = job.spec.partitions.iter();
                let shown = own.filter(|name| partitions.as_ref().is_none_or(|p| p.contains(name)));
                shown.for_each(|name| add(Job { listed_under: Some(name), ..job }));
            } else {
                add(job);
            }
        }
        rows.sort_by_key(Job::rank);
        rows
    }
}
