//! Names the hosts that a new configuration stops from speaking for any user.

use std::collections::BTreeMap;

use anyhow::Result;
use muster_client::BlockingClient;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Config, HostRole, HostView, HostsQuery};
use muster_slurm::config::{is_login_node, node_hostname};
use muster_slurm::syntax::hostlist;

/// Call this before `new` is committed. It returns a line for the administrator, if any host loses trust.
pub(super) fn losses(
    client: &mut BlockingClient,
    old: &Config,
    new: &Config,
) -> Result<Option<String>> {
    if new.login_nodes.is_none() {
        return Ok(None);
    }
    let hosts = client.read(Subject::Hosts(HostsQuery::default()))?.hosts;
    let mut names = losers(&hosts, old, new);
    hostlist::sort(&mut names);
    Ok((!names.is_empty()).then(|| {
        format!(
            "These nodes now speak only for the owners of their jobs: {}. Name those that users log \
             in to in MusterLoginNodes.",
            hostlist::fold(names)
        )
    }))
}

fn losers(hosts: &[HostView], old: &Config, new: &Config) -> Vec<String> {
    let mut nodes = BTreeMap::new();
    for node in &new.nodes {
        let hostname = node_hostname(node);
        let names = hostname.split('.').take(1).chain([hostname, &*node.name]);
        nodes.extend(names.map(|name| (name, &*node.name)));
    }
    let trusted = hosts.iter().filter(|host| {
        host.role == Some(HostRole::Node.into()) && !host.is_limited && !host.is_revoked
    });
    let limited = trusted.filter_map(|host| {
        // A compute node that leaves the configuration is limited too.
        let left = Some(&*host.node).filter(|node| !node.is_empty() && !is_login_node(old, node));
        nodes.get(&*host.name).copied().or(left).filter(|node| !is_login_node(new, node))
    });
    limited.map(str::to_owned).collect()
}
