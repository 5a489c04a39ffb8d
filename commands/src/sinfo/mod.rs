//! `sinfo`: partitions, and the states of their nodes.

pub(crate) mod fields;
mod options;
mod reservations;
mod rows;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Client, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery};

use self::fields::{FIELDS, Get};
use self::options::Settings;
pub(crate) use self::options::command;
use crate::table::{Layout, Order, Page};
use crate::views::listing::Format;
use crate::views::node::{Node, memberships};
use crate::{json, views};

const NAME: &str = "sinfo";

const DEFAULT: &str = "%9P %.5a %.10l %.6D %.6t %N";
const LONG: &str = "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N";
const SUMMARY: &str = "%9P %.5a %.10l %.16F %N";
const NODES: &str = "%9N %.6D %.9P %6t";
const LONG_NODES: &str = "%9N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E";
const REASONS: &str = "%20E %9u %19H %N";
const LONG_REASONS: &str = "%20E %12U %19H %6t %N";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = Settings::default();
    settings.all = views::sees_hidden();
    command().parse(&mut settings, args)?;
    let mut report = Report::new(&settings, std::env::var("SINFO_FORMAT").ok())?;
    for field in &report.layout.unknown {
        let complaint = match settings.listing.names {
            Some(_) => Exit::error(format_args!("Invalid job format specification: {field}")),
            None => {
                Exit::default().and_bare(format_args!("Invalid node format specification: {field}"))
            }
        };
        console::complain(NAME, &complaint);
    }
    let style = views::style(NAME);
    let mut client = Client::connect()?;
    settings.listing.repeat(|| {
        let subject = Subject::Cluster(ClusterQuery::default());
        let answer = views::load(&mut client, "slurm_load_partitions", subject)?;
        let answer = views::with_inherited_settings(answer);
        views::check_clusters(&settings.listing.clusters, &answer.cluster_name)?;
        views::print(&style, answer.now_ms, |page| report.render(&answer, page))
    })
}

/// All that turns an answer into text.
struct Report<'a> {
    settings: &'a Settings,
    layout: Layout<Get>,
    /// Whether the layout is a built-in one, whose columns of names grow to fit.
    fits_names: bool,
    order: Order<Get>,
}

impl<'a> Report<'a> {
    fn new(settings: &'a Settings, variable: Option<String>) -> Result<Self, Exit> {
        let default = match (settings, settings.listing.long) {
            (Settings { summarize: true, .. }, _) => SUMMARY,
            (Settings { by_node: true, .. }, false) => NODES,
            (Settings { by_node: true, .. }, true) => LONG_NODES,
            (Settings { reasons: true, .. }, false) => REASONS,
            (Settings { reasons: true, .. }, true) => LONG_REASONS,
            (_, false) => DEFAULT,
            (_, true) => LONG,
        };
        let variable = variable.filter(|format| !format.is_empty() && default == DEFAULT);
        let format = settings.listing.format()?.or(variable.map(Format::Letters));
        let fits_names = format.is_none();
        let layout = format.unwrap_or_else(|| Format::Letters(default.into())).layout(FIELDS)?;
        let sort = if settings.by_node { "N" } else { "#P,-t" };
        let order = Order::parse(settings.sort.as_deref().unwrap_or(sort), FIELDS);
        Ok(Self { settings, layout, fits_names, order })
    }

    fn render(&mut self, answer: &Answer, page: &mut Page) -> io::Result<()> {
        if self.settings.listing.json {
            return self.render_json(answer, page);
        }
        if self.settings.reservations {
            return reservations::render(answer, self.settings.listing.no_header, page);
        }
        let mut rows = rows::gather(self.settings, &self.layout, answer);
        self.order.sort(&mut rows, |key, row| match key.field.letter {
            Some('P' | 'R') if key.as_configured => row.position.into(),
            _ => row.value(&key.field.get),
        });
        for row in rows.iter().filter(|_| self.fits_names) {
            self.layout.widen('P', fields::marked_name(row.partition).len());
            self.layout.widen('N', row.nodes.first().map_or(0, |node| node.config.name.len() + 1));
        }
        self.settings.listing.head(page, &answer.cluster_name, &self.layout)?;
        rows.iter().try_for_each(|row| page.row(&self.layout, |get| row.value(get)))
    }

    fn render_json(&self, answer: &Answer, page: &mut Page) -> io::Result<()> {
        if self.settings.reservations {
            return json::write(
                page,
                "reservations",
                answer.reservations.iter().map(json::cluster::reservation),
            );
        }
        let (nodes, memberships) = (Node::all(answer), memberships(answer));
        let records =
            nodes.iter().filter(|node| self.settings.shows_node(node)).filter_map(|node| {
                let partitions = memberships.get(&*node.config.name)?;
                let is_shown = partitions.iter().any(|it| self.settings.shows_partition(it));
                is_shown.then(|| json::cluster::node(node, partitions))
            });
        json::write(page, "nodes", records)
    }
}
