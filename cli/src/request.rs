//! Sends an administrator's command to the leader.

use anyhow::{Result, bail};
use muster_client::BlockingClient;
use muster_proto::v1::command::Action;
use muster_proto::v1::reply;

/// Sends a command to the cluster, and turns a refusal into an error.
pub(crate) fn execute(client: &mut BlockingClient, action: Action) -> Result<reply::Result> {
    match client.execute(action)? {
        reply::Result::Refused(refusal) => {
            bail!(muster_commands::queries::refusals::refusal_text(&refusal))
        }
        result => Ok(result),
    }
}
