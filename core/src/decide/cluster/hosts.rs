//! Decides the making of tokens, the joining of hosts and the revocation of their certificates.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use ipnet::IpNet;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    HostJoined, HostRevoked, HostRole, HostsInvited, Invite, JoinRequest, Refusal, Reuse, User,
    reply,
};
use muster_slurm::config;
use muster_slurm::limits::{OPEN_TOKENS, TOKEN_LIFETIME};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Time;

use super::nodes;
use crate::decide::Decision;
use crate::state::State;

/// The longest host name. A certificate holds the name in a DNS name, which has 253 bytes and takes
/// two digits for each byte.
const HOST_BYTES: usize = 112;
/// The most networks that one token may state.
const NETWORKS: usize = 64;
/// How many bytes of a token's proof make its id.
const ID_BYTES: usize = 6;

/// The hash that the log holds in place of a token's secret.
pub fn proof(secret: &[u8]) -> Bytes {
    Bytes::copy_from_slice(blake3::hash(secret).as_bytes())
}

/// The name by which a token is listed and revoked.
pub fn invitation_id(proof: &[u8]) -> String {
    proof.iter().take(ID_BYTES).map(|byte| format!("{byte:02x}")).collect()
}

/// Parses a network in CIDR notation, or one address.
pub fn network(text: &str) -> Result<IpNet, String> {
    let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let parsed = parsed.map(|network: IpNet| network.trunc());
    parsed.map_err(|_| format!("{text:.60} is not a network such as 10.1.0.0/16"))
}

pub fn host_names(list: &str) -> Result<BTreeSet<String>, Refusal> {
    let invalid = |cause: String| refuse_with(Code::InvalidHost, cause);
    let names = hostlist::expand(list).map_err(|error| invalid(error.to_string()))?;
    for name in &names {
        config::name(name).map_err(|expected| invalid(format!("{name:?}: {expected}")))?;
        if name.len() > HOST_BYTES {
            return Err(invalid(format!("{name} is longer than {HOST_BYTES} bytes")));
        }
    }
    if names.is_empty() {
        Err(invalid("none is named".into()))
    } else {
        Ok(BTreeSet::from_iter(names))
    }
}

pub(in crate::decide) fn invite(state: &State, mut request: Invite) -> Result<Decision, Refusal> {
    let hosts = host_names(&request.hosts)?;
    let lifetime = Duration::from_secs(request.lifetime_s);
    if request.proof.len() != blake3::OUT_LEN || HostRole::try_from(request.role).is_err() {
        return Err(refuse(Code::Malformed));
    }
    let role = request.role();
    if let Some(reuse) = &mut request.reuse {
        check_reuse(state, &hosts, role, reuse)?;
    } else if lifetime > TOKEN_LIFETIME {
        let days = TOKEN_LIFETIME.as_secs() / 86_400;
        return Err(refuse_with(Code::TooLarge, format!("a token may last {days} days")));
    }
    if state.hosts().invitations(state.now()).count() >= OPEN_TOKENS {
        return Err(refuse_with(
            Code::TooLarge,
            format!("{OPEN_TOKENS} tokens have yet to expire"),
        ));
    }
    let invited = HostsInvited {
        proof: request.proof,
        role: request.role,
        hosts: hosts.into_iter().collect(),
        expires_ms: if request.reuse.is_some() { Time::FOR_EVER } else { state.now() + lifetime }.0,
        reuse: request.reuse,
    };
    let ca = state.founded().map(|it| it.ca_certificate.clone()).unwrap_or_default();
    Ok(Decision { events: vec![Kind::HostsInvited(invited)], result: reply::Result::Invited(ca) })
}

/// Checks a reusable token, and puts its networks in their normal form. It may name nodes that are
/// not configured yet, since each use is checked again.
fn check_reuse(
    state: &State,
    hosts: &BTreeSet<String>,
    role: HostRole,
    reuse: &mut Reuse,
) -> Result<(), Refusal> {
    if role != HostRole::Node {
        return Err(refuse_with(Code::InvalidHost, "a reusable token is only for compute nodes"));
    }
    if reuse.networks.len() > NETWORKS {
        return Err(refuse_with(Code::TooLarge, format!("a token may state {NETWORKS} networks")));
    }
    for text in &mut reuse.networks {
        *text = network(text).map_err(|cause| refuse_with(Code::Malformed, cause))?.to_string();
    }
    hosts.iter().try_for_each(|host| check_replaceable(state, host))
}

/// Refuses a name that is more than a compute node's. The caller checks for the founding controllers.
fn check_replaceable(state: &State, name: &str) -> Result<(), Refusal> {
    let hosts = state.hosts();
    let node = state.node_of_host(name);
    let holder = state.host_of_node(node);
    let runs_jobs = state.layout().find_node(node).is_some() || hosts.is_former_node(name);
    let has_other_role = |host| hosts.member(host).is_some_and(|it| it.role() != HostRole::Node);
    // Only a founding controller has a certificate without having joined.
    let is_founder =
        holder != node && hosts.joined(holder).is_none() && hosts.admits(holder, Time(0));
    let what = if node != name {
        format!("the NodeHostname of {node}")
    } else if has_other_role(node) || has_other_role(holder) || is_founder {
        "a console or a controller".into()
    } else if config::is_login_node(state.config(), node)
        || !runs_jobs && hosts.member(name).is_some_and(|it| !it.by_reusable_token)
    {
        "a login host".into()
    } else {
        return Ok(());
    };
    let detail = format!("a reusable token is only for compute nodes, and {name} is {what}");
    Err(refuse_with(Code::InvalidHost, detail))
}

pub(in crate::decide) fn revoke_invitation(state: &State, id: &str) -> Result<Decision, Refusal> {
    let proofs = state.hosts().invitations(state.now()).map(|(proof, _)| proof);
    let named = proofs.filter(|proof| invitation_id(proof) == id);
    let events = Vec::from_iter(named.map(|proof| Kind::InvitationRevoked(proof.clone().into())));
    if events.is_empty() {
        let detail = format!("`muster token --list` has no {id:.60}");
        return Err(refuse_with(Code::InvalidToken, detail));
    }
    Ok(Decision::done(events))
}

/// The `NodeAddr` that must be resolved to set the request's `is_nodes_address`, if that matters.
pub fn join_address<'a>(state: &'a State, request: &JoinRequest) -> Option<&'a str> {
    let invitation = state.hosts().invitation(&proof(&request.secret), state.now())?;
    let node = state.layout().node(state.layout().find_host(&request.host)?);
    let is_needed = !is_from(invitation.reuse.as_ref()?, request);
    (is_needed && invitation.hosts.contains(&node.name)).then(|| config::node_addr(node))
}

/// Whether a request comes from one of a token's networks.
fn is_from(reuse: &Reuse, request: &JoinRequest) -> bool {
    let mut networks = reuse.networks.iter().flat_map(|text| network(text));
    request.address.parse::<IpAddr>().is_ok_and(|from| networks.any(|it| it.contains(&from)))
}

/// Admits a host, and returns the admission with its events. The same key gets the same admission
/// again, so a host may retry until it is answered.
///
/// The caller checks that the earlier holder of a reusable token no longer answers.
pub fn join(state: &State, request: &JoinRequest) -> Result<(HostJoined, Vec<Kind>), Refusal> {
    let hosts = state.hosts();
    let proof = proof(&request.secret);
    let invalid = |cause: String| refuse_with(Code::InvalidToken, cause);
    let invitation = hosts.invitation(&proof, state.now());
    let invitation = invitation
        .ok_or_else(|| invalid("it has expired or been revoked, or was never made".into()))?;
    let reuse = invitation.reuse.as_ref();
    // A host may join by its `NodeHostname` with a token for its node, and then bears the node's name.
    let node = state.node_of_host(&request.host).to_owned();
    let is_for_node =
        invitation.hosts.contains(&node) || hosts.joined(&node).is_some_and(|it| it.proof == proof);
    let is_renamed = (is_for_node || reuse.is_some()) && invitation.role != HostRole::Controller;
    let host = if is_renamed { &node } else { &request.host };
    let is_same = |joined: &&HostJoined| joined.proof == proof && joined.key == request.agent_key;
    if let Some(same) = hosts.member(host).filter(is_same) {
        return Ok((same.clone(), Vec::new()));
    }
    if !invitation.hosts.contains(host) {
        return Err(invalid(match hosts.joined(host).filter(|it| it.proof == proof) {
            Some(_) if reuse.is_some() => format!("{host} has been revoked"),
            Some(_) => format!("{host} has used it already"),
            None => format!("it is not for {host:.112}"),
        }));
    }
    let mut holders = BTreeSet::new();
    if let Some(reuse) = reuse {
        if state.layout().find_node(host).is_none() {
            return Err(refuse_with(Code::InvalidHost, format!("{host} is not a configured node")));
        }
        check_replaceable(state, host)?;
        if !request.is_nodes_address && !is_from(reuse, request) {
            let from = &request.address;
            return Err(invalid(format!(
                "{from} is neither the address of {host} nor in a network that the token states"
            )));
        }
        holders.extend(state.node(host).map(|_| state.host_of_node(host)));
    }
    // A founding controller has a certificate that the log does not know of.
    if hosts.joined(host).is_some() || invitation.role == HostRole::Controller {
        holders.insert(host);
    }
    let joined = HostJoined {
        host: host.clone(),
        role: invitation.role.into(),
        admitted_ms: revocation(state, host).through_ms + 1,
        proof,
        key: request.agent_key.clone(),
        by_reusable_token: reuse.is_some(),
        address: request.address.clone(),
    };
    let revoked = |holder| {
        Kind::HostRevoked(HostRevoked { keeps_reusable_tokens: true, ..revocation(state, holder) })
    };
    let events = holders.into_iter().map(revoked).chain([Kind::HostJoined(joined.clone())]);
    Ok((joined, events.collect()))
}

/// Revokes the hosts in `list`. Those that are nodes lose their jobs at once, since they can no
/// longer report.
pub(in crate::decide) fn revoke(
    state: &State,
    user: &User,
    list: &str,
) -> Result<Decision, Refusal> {
    let mut names = host_names(list)?;
    names.extend(Vec::from_iter(names.iter().map(|name| state.host_of_node(name).to_owned())));
    let mut events =
        Vec::from_iter(names.iter().map(|it| Kind::HostRevoked(revocation(state, it))));
    let is_current = |host: &&String| state.host_of_node(state.node_of_host(host)) == *host;
    let names = names.iter().filter(is_current).map(|host| state.node_of_host(host));
    let nodes = names.filter(|name| state.layout().find_node(name).is_some()).collect();
    events.extend(nodes::set_down_revoked(state, user, &nodes));
    Ok(Decision::done(events))
}

/// A revocation that covers every certificate that the host has been given.
pub(in crate::decide) fn revocation(state: &State, host: &str) -> HostRevoked {
    let admitted = state.hosts().joined(host).map(|it| Time(it.admitted_ms));
    let latest = admitted.max(state.hosts().revoked_through(host)).unwrap_or_default();
    let through_ms = state.now().max(latest).0;
    HostRevoked { host: host.to_owned(), through_ms, keeps_reusable_tokens: false }
}
