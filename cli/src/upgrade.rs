//! `muster upgrade`: the last step of an upgrade, after which the earlier release cannot come back.

use anyhow::{Context, Result};
use muster_client::BlockingClient;
use muster_proto::v1::command::Action;

use crate::output::print;
use crate::request::execute;

pub fn run() -> Result<()> {
    let mut client = BlockingClient::connect()?;
    let statuses = client.controllers()?;
    let known = statuses.iter().filter_map(|it| Some(it.software.as_ref()?.format)).max();
    let newest = known.context("no controller answers")?;
    if statuses.iter().any(|status| status.format == newest) {
        return print(format!(
            "The log is in format {newest}, the newest that any controller knows.\n"
        ));
    }
    execute(&mut client, Action::RaiseFormat(newest))?;
    print(format!(
        "The log is now in format {newest}. Run `muster config apply` for the settings that needed it.\n"
    ))
}
