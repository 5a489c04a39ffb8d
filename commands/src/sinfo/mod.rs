//! `sinfo`: partitions, and the states of their nodes.

pub(crate) mod fields;
mod options;
mod reservations;
mod rows;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery};

use self::fields::{FIELDS, SinfoGetter};
use self::options::SinfoSettings;
pub(crate) use self::options::command;
use crate::table::listing::ListingFormat;
use crate::table::{SortOrder, TableLayout, TableWriter};
use crate::views::partition::PartitionSizes;
use crate::views::reservation::DisplayedReservation;
use crate::{json, output, queries, views};

const NAME: &str = "sinfo";

const DEFAULT: &str = "%9P %.5a %.10l %.6D %.6t %N";
const LONG: &str = "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N";
const SUMMARY: &str = "%9P %.5a %.10l %.16F %N";
const NODES: &str = "%9N %.6D %.9P %6t";
const LONG_NODES: &str = "%9N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E";
const REASONS: &str = "%20E %9u %19H %N";
/// All that nodes must have in common to share a record of `--json`.
const JSON: &str = "PartitionName,StateComplete,Features,features_act,Gres,GresUsed,AllocMem,Reason,TimeStamp,User,Comment,Extra,Reservation";
const LONG_REASONS: &str = "%20E %12U %19H %6t %N";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SinfoSettings::default();
    settings.all = queries::sees_hidden();
    command().parse(&mut settings, args)?;
    let mut report = SinfoReport::new(&settings, std::env::var("SINFO_FORMAT").ok())?;
    for field in &report.layout.unknown {
        let complaint = match settings.listing.names {
            Some(_) => Exit::error(format_args!("Invalid job format specification: {field}")),
            None => {
                Exit::default().and_bare(format_args!("Invalid node format specification: {field}"))
            }
        };
        console::complain(NAME, &complaint);
    }
    let style = output::style(NAME);
    let mut client = BlockingClient::connect()?;
    settings.listing.repeat(|| {
        let subject = Subject::Cluster(ClusterQuery::default());
        let answer = queries::load(&mut client, "slurm_load_partitions", subject)?;
        let answer = views::partition::with_inherited_settings(answer);
        queries::check_clusters(&settings.listing.clusters, &answer.cluster_name)?;
        output::print(&style, answer.now_ms, |page| report.render(&answer, page))
    })
}

/// The settings, layout and sort order with which an answer is printed.
struct SinfoReport<'a> {
    settings: &'a SinfoSettings,
    layout: TableLayout<SinfoGetter>,
    /// Whether the layout is a built-in one, whose columns of names grow to fit.
    fits_names: bool,
    order: SortOrder<SinfoGetter>,
}

impl<'a> SinfoReport<'a> {
    fn new(settings: &'a SinfoSettings, variable: Option<String>) -> Result<Self, Exit> {
        let default = match (settings, settings.listing.long) {
            (SinfoSettings { summarize: true, .. }, _) => SUMMARY,
            (SinfoSettings { by_node: true, .. }, false) => NODES,
            (SinfoSettings { by_node: true, .. }, true) => LONG_NODES,
            (SinfoSettings { reasons: true, .. }, false) => REASONS,
            (SinfoSettings { reasons: true, .. }, true) => LONG_REASONS,
            (_, false) => DEFAULT,
            (_, true) => LONG,
        };
        let variable = variable.filter(|format| !format.is_empty() && default == DEFAULT);
        let format = settings.listing.format()?.or(variable.map(ListingFormat::Letters));
        let format = settings.listing.json.then(|| ListingFormat::Names(JSON.into())).or(format);
        let fits_names = format.is_none();
        let layout =
            format.unwrap_or_else(|| ListingFormat::Letters(default.into())).layout(FIELDS)?;
        let sort = if settings.by_node { "N" } else { "#P,-t" };
        let order = SortOrder::parse(settings.sort.as_deref().unwrap_or(sort), FIELDS);
        Ok(Self { settings, layout, fits_names, order })
    }

    fn render(&mut self, answer: &Answer, page: &mut TableWriter) -> io::Result<()> {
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

    fn render_json(&self, answer: &Answer, page: &mut TableWriter) -> io::Result<()> {
        if self.settings.reservations {
            let records =
                DisplayedReservation::all(answer).map(|it| json::cluster::reservation(&it));
            return json::write(page, answer, json::RESERVATIONS, records);
        }
        let sizes = PartitionSizes::new(answer);
        let mut partitions = BTreeMap::new();
        let records =
            rows::gather(self.settings, &self.layout, answer).into_iter().filter_map(|row| {
                let describe = || json::cluster::partition(row.partition, &sizes);
                let partition = partitions.entry(row.position).or_insert_with(describe).clone();
                json::cluster::node_group(partition, &row.nodes)
            });
        json::write(page, answer, json::plain("sinfo"), records)
    }
}
