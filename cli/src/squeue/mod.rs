//! `squeue`: the jobs that are pending or running.

mod fields;
mod options;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_core::refusal::{Code, refuse};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, JobFilter, JobState, QueueQuery};

use self::fields::Get;
use self::options::Settings;
use crate::client::Client;
use crate::console::{self, Exit};
use crate::table::{Layout, Order, Page};
use crate::views::job::Job;
use crate::views::listing::Format;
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
    let operands = options::command().parse(&mut settings, args)?;
    settings.take_operands(&operands)?;
    let report = Report::new(&settings, |name| std::env::var(name).ok())?;
    let kind = if settings.steps { "job step" } else { "job" };
    for field in &report.layout.unknown {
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
        views::print(&style, answer.now_ms, |page| report.render(&answer, page))
    })
}

fn check_nodes(client: &mut Client, nodes: &[String]) -> Result<(), Exit> {
    let cluster = load(client, CALL, Subject::Cluster(ClusterQuery {}))?;
    let known: BTreeSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
    match nodes.iter().find(|node| !known.contains(node)) {
        Some(node) => Err(Exit::error(format_args!("Invalid node name {node}"))),
        None => Ok(()),
    }
}

/// One job that is asked for by itself must exist, whether or not it passes the other filters.
fn check_job(client: &mut Client, id: u64) -> Result<(), Exit> {
    let filter = JobFilter { ids: vec![id], ..JobFilter::default() };
    let query = QueueQuery { filter: Some(filter), recently_ended: true, skip_hidden: false };
    if load(client, CALL, Subject::Queue(query))?.jobs.is_empty() {
        return Err(views::refused_by(CALL, &refuse(Code::InvalidJobId)));
    }
    Ok(())
}

/// All that turns an answer into text.
struct Report<'a> {
    settings: &'a Settings,
    layout: Layout<Get>,
    order: Order<Get>,
}

impl<'a> Report<'a> {
    fn new(
        settings: &'a Settings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Exit> {
        let (fields, default, sort) = match settings {
            Settings { steps: true, .. } => (fields::STEPS, STEPS, "P,i"),
            Settings { start: true, .. } => (fields::JOBS, START, "S"),
            _ if settings.listing.long => (fields::JOBS, LONG, "P,t,-p"),
            _ => (fields::JOBS, DEFAULT, "P,t,-p"),
        };
        let from_variables = || {
            let variable = |name| variable(name).filter(|format| !format.is_empty());
            let letters = variable("SQUEUE_FORMAT").map(Format::Letters);
            letters.or_else(|| variable("SQUEUE_FORMAT2").map(Format::Names))
        };
        let format = settings.listing.format()?;
        let format = format.or_else(|| from_variables().filter(|_| default == DEFAULT));
        let layout = format.unwrap_or_else(|| Format::Letters(default.into())).layout(fields)?;
        let order = Order::parse(settings.sort.as_deref().unwrap_or(sort), fields);
        if let Some(letter) = order.unknown.last() {
            return Err(Exit::error(format_args!("Invalid sort specification: {letter}")));
        }
        Ok(Self { settings, layout, order })
    }

    fn render(&self, answer: &Answer, page: &mut Page) -> io::Result<()> {
        let mut rows = self.rows(answer);
        self.order.sort(&mut rows, |key, job| (key.field.get)(job));
        self.settings.listing.head(page, &answer.cluster_name, &self.layout)?;
        rows.iter().try_for_each(|job| page.row(&self.layout, |get| get(job)))
    }

    fn rows<'b>(&self, answer: &'b Answer) -> Vec<Job<'b>> {
        let Settings { by_partition, partitions, units, .. } = self.settings;
        let mut rows = Vec::with_capacity(answer.jobs.len());
        for job in Job::all(answer, *units) {
            if *by_partition && job.state() == JobState::Pending {
                let own = job.spec.partitions.iter();
                let shown = own.filter(|name| partitions.as_ref().is_none_or(|p| p.contains(name)));
                rows.extend(shown.map(|name| Job { listed_under: Some(name), ..job }));
            } else {
                rows.push(job);
            }
        }
        rows
    }
}
