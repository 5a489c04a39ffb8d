//! `sreport`: how the cluster was used during a period, in all and by account and user.

mod request;
mod rows;
mod sheet;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Client, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{DirectoryQuery, UsageQuery};

use self::request::Request;
pub(crate) use self::request::command;
use self::sheet::{Columns, Sheet};
use crate::views;

const NAME: &str = "sreport";
const CALL: &str = "sreport:";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let (request, style) = (Request::parse(args)?, views::style(NAME));
    let period = request.period(&muster_client::now().to_zoned_datetime(style.zone.clone()))?;
    let columns = Columns::new(&request)?;
    let mut client = Client::connect()?;
    let query = UsageQuery { since_ms: period.since.0, until_ms: period.until.0 };
    let answer = views::load(&mut client, CALL, Subject::Usage(query))?;
    views::check_clusters(&request.clusters, &answer.cluster_name)?;
    let accounts = views::load(&mut client, CALL, Subject::Directory(DirectoryQuery::default()))?;
    let usage = answer.usage.unwrap_or_default();
    let sheet = Sheet { request: &request, period, cluster: &answer.cluster_name, usage: &usage };
    let resources = sheet.resources()?;
    let directory = accounts.directory.unwrap_or_default().into();
    let rows = rows::of(&request, &usage, &directory, &resources[0]);
    views::print(&style, answer.now_ms, |page| {
        sheet.print(&columns, &rows, &resources, &style, page)
    })
}
