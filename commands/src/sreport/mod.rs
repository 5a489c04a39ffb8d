//! `sreport`: how the cluster was used during a period, in all and by account and user.

pub mod goodput;
mod report;
mod request;
mod rows;
mod sizes;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{DirectoryQuery, UsageQuery, UsageView};
use muster_slurm::usage::Period;

use self::goodput::GoodputTable;
use self::report::{UsageColumns, UsageReport};
pub(crate) use self::request::command;
use self::request::{SreportRequest, UsageReportKind};
use crate::table::TimeStyle;
use crate::{output, queries};

const NAME: &str = "sreport";
const CALL: &str = "sreport:";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let request = SreportRequest::parse(args)?;
    let style = output::style(NAME);
    let period = request.period(&muster_client::now().to_zoned_datetime(style.zone.clone()))?;
    if request.report == UsageReportKind::Goodput {
        return show_goodput(&request, period, &style);
    }
    let columns = UsageColumns::new(&request)?;
    let mut client = BlockingClient::connect()?;
    let by_size = matches!(request.report, UsageReportKind::Sizes(_));
    let by_wckey = request.report.has_wckeys() || !request.wckeys.is_empty();
    let query =
        UsageQuery { since_ms: period.since.0, until_ms: period.until.0, by_wckey, by_size };
    let answer = queries::load(&mut client, CALL, Subject::Usage(query))?;
    queries::check_clusters(&request.clusters, &answer.cluster_name)?;
    let accounts = queries::load(&mut client, CALL, Subject::Directory(DirectoryQuery::default()))?;
    let usage = answer.usage.unwrap_or_default();
    if usage.has_closed_time {
        let caveat = "this covers a closed period, and includes any later corrections to it; \
                      `muster statement` has the figures as they were closed";
        console::notice(NAME, caveat);
    }
    let usage_report =
        UsageReport { request: &request, period, cluster: &answer.cluster_name, usage: &usage };
    let resources = usage_report.resources()?;
    let directory = accounts.directory.unwrap_or_default().into();
    output::print(&style, answer.now_ms, |page| match request.report {
        UsageReportKind::Sizes(kind) => {
            sizes::print(&usage_report, kind, &directory, &resources[0], &style, page)
        }
        _ => {
            let rows = rows::of(&request, &usage, &directory, &resources[0]);
            usage_report.print(&columns, &rows, &resources, &style, page)
        }
    })
}

fn show_goodput(request: &SreportRequest, period: Period, style: &TimeStyle) -> Result<(), Exit> {
    let table = GoodputTable::new(request)?;
    let answer = queries::load(&mut BlockingClient::connect()?, CALL, goodput::query(period))?;
    queries::check_clusters(&request.clusters, &answer.cluster_name)?;
    let view = answer.goodput.unwrap_or_default();
    for (tres, classes) in table.rows(&view) {
        goodput::caveats(tres, &classes).for_each(|caveat| console::notice(NAME, caveat));
    }
    let report = UsageReport {
        request,
        period,
        cluster: &answer.cluster_name,
        usage: &UsageView::default(),
    };
    output::print(style, answer.now_ms, |page| table.print(&report, &view, style, page))
}
