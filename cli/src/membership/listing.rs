//! `muster hosts` and `muster token --list`: the tables of hosts and of tokens for joining.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use jiff::tz::TimeZone;
use muster_client::BlockingClient;
use muster_client::visible::visible;
use muster_commands::queries::refusals::refusal_text;
use muster_core::decide::host_names;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, HostRole, HostView, HostsQuery, InvitationView};
use muster_slurm::syntax::{duration, hostlist, moment};
use muster_slurm::units::Time;

use crate::output::print;

const UNKNOWN: &str = "-";

#[derive(Args)]
pub struct HostsArgs {
    /// A host list [default: all]
    hosts: Option<String>,
}

impl HostsArgs {
    pub fn run(self) -> Result<()> {
        let named = self.hosts.as_deref().map(host_names).transpose();
        let named = named.map_err(|refusal| anyhow!(refusal_text(&refusal)))?;
        let mut client = BlockingClient::connect()?;
        let mut hosts = read(&mut client, HostsQuery::default())?.hosts;
        if let Some(mut named) = named {
            hosts.retain(|host| named.contains(&host.name) || named.contains(&host.node));
            hosts.iter().flat_map(|it| [&it.name, &it.node]).for_each(|it| _ = named.remove(it));
            if let Some(unknown) = named.first() {
                bail!("there is no host {unknown}");
            }
        }
        // A controller's row has its controller's release, and the earlier of its two expiries.
        let statuses = client.controllers()?;
        let statuses = BTreeMap::from_iter(statuses.iter().map(|status| (&status.name, status)));
        for host in &mut hosts {
            if let Some(status) = statuses.get(&host.name)
                && let Some(health) = status.health
            {
                let expiries = host.certificate_expires_ms.into_iter();
                host.certificate_expires_ms = expiries.chain([health.certificate_expires_ms]).min();
                host.software.clone_from(&status.software);
                host.silent_ms = Some(0);
            }
        }
        hosts.sort_by(|a, b| hostlist::natural_key(&a.name).cmp(hostlist::natural_key(&b.name)));
        let heading = ["NAME", "ROLE", "SPEAKS_FOR", "VERSION", "EXPIRES", "HEARD"];
        let zone = TimeZone::system();
        print(table(heading, hosts.iter().map(|host| host_row(host, &zone))))
    }
}

pub(super) fn read(client: &mut BlockingClient, query: HostsQuery) -> Result<Answer> {
    let answer = client.read(Subject::Hosts(query))?;
    match &answer.refused {
        Some(refusal) => bail!(refusal_text(refusal)),
        None => Ok(answer),
    }
}

fn host_row(host: &HostView, zone: &TimeZone) -> [String; 6] {
    let role = match host.role() {
        HostRole::Node if host.node.is_empty() && !host.is_limited => "login",
        role => role_name(role),
    };
    let (speaks_for, expires) = match host.certificate_expires_ms {
        _ if host.is_revoked => ("nobody", "revoked".to_owned()),
        _ if host.role.is_none() => ("nobody", "unjoined".to_owned()),
        expires_ms => (
            if host.is_limited { "its-jobs" } else { "anyone" },
            expires_ms.map_or(UNKNOWN.to_owned(), |ms| moment::format(Time(ms), zone)),
        ),
    };
    [
        host.name.clone(),
        role.to_owned(),
        speaks_for.to_owned(),
        host.software.as_ref().map_or(UNKNOWN, |software| &software.version).to_owned(),
        expires,
        host.silent_ms.map_or(UNKNOWN.to_owned(), |ms| duration::compact(ms / 1000)),
    ]
}

pub(super) fn tokens(all: &[InvitationView]) -> String {
    let zone = TimeZone::system();
    let row = |token: &InvitationView| {
        let (expires, from) = match &token.reuse {
            Some(reuse) => {
                let sources =
                    ["own-address"].into_iter().chain(reuse.networks.iter().map(|it| &**it));
                ("never".to_owned(), Vec::from_iter(sources).join(","))
            }
            None => (moment::format(Time(token.expires_ms), &zone), "anywhere".to_owned()),
        };
        let uses = if token.reuse.is_some() { "reusable" } else { "once" };
        let role = role_name(token.role());
        [token.id.clone(), role.into(), uses.into(), expires, from, token.hosts.clone()]
    };
    table(["ID", "ROLE", "USE", "EXPIRES", "FROM", "HOSTS"], all.iter().map(row))
}

fn role_name(role: HostRole) -> &'static str {
    match role {
        HostRole::Node => "node",
        HostRole::Console => "console",
        HostRole::Controller => "controller",
    }
}

/// Each column is as wide as its longest cell.
fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter([heading.map(str::to_owned)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; N] =
        std::array::from_fn(|column| if column + 1 < N { width(column) } else { 0 });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", visible(Vec::from_iter(cells).join("  ").as_bytes()))
    };
    rows.iter().map(line).collect()
}
