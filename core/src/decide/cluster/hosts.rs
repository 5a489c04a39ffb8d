//! Decides the making of tokens, the joining of hosts and the revocation of their certificates.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    HostJoined, HostRevoked, HostRole, HostsInvited, Invite, JoinRequest, Refusal, User, reply,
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

/// The hash that the log holds in place of a token's secret.
pub fn proof(secret: &[u8]) -> Bytes {
    Bytes::copy_from_slice(blake3::hash(secret).as_bytes())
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

pub(in crate::decide) fn invite(state: &State, request: Invite) -> Result<Decision, Refusal> {
    let hosts = host_names(&request.hosts)?;
    let lifetime = Duration::from_secs(request.lifetime_s);
    if request.proof.len() != blake3::OUT_LEN || HostRole::try_from(request.role).is_err() {
        return Err(refuse(Code::Malformed));
    }
    if lifetime > TOKEN_LIFETIME {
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
        expires_ms: (state.now() + lifetime).0,
    };
    let ca = state.founded().map(|it| it.ca_certificate.clone()).unwrap_or_default();
    Ok(Decision { events: vec![Kind::HostsInvited(invited)], result: reply::Result::Invited(ca) })
}

/// Admits a host, and returns the admission with its events. The same key gets the same admission
/// again, so a host may retry until it is answered.
pub fn join(state: &State, request: &JoinRequest) -> Result<(HostJoined, Vec<Kind>), Refusal> {
    let hosts = state.hosts();
    let proof = proof(&request.secret);
    let invalid = |cause: String| refuse_with(Code::InvalidToken, cause);
    let invitation = hosts.invitation(&proof, state.now());
    let invitation =
        invitation.ok_or_else(|| invalid("it has expired, or was never made".into()))?;
    // A host may join by its `NodeHostname` with a token for its node, and then bears the node's name.
    let node = state.node_of_host(&request.host).to_owned();
    let is_for_node =
        invitation.hosts.contains(&node) || hosts.joined(&node).is_some_and(|it| it.proof == proof);
    let is_renamed = is_for_node && invitation.role != HostRole::Controller;
    let host = if is_renamed { &node } else { &request.host };
    let used = hosts.joined(host).filter(|it| it.proof == proof);
    if let Some(same) = used.filter(|joined| {
        joined.key == request.agent_key && hosts.admits(host, Time(joined.admitted_ms))
    }) {
        return Ok((same.clone(), Vec::new()));
    }
    if !invitation.hosts.contains(host) {
        return Err(invalid(match used {
            Some(_) => format!("{host} has used it already"),
            None => format!("it is not for {host:.112}"),
        }));
    }
    // A founding controller has a certificate that the log does not know of.
    let has_had_one = hosts.joined(host).is_some() || invitation.role == HostRole::Controller;
    let revoked = revocation(state, host);
    let joined = HostJoined {
        host: host.clone(),
        role: invitation.role.into(),
        admitted_ms: revoked.through_ms + 1,
        proof,
        key: request.agent_key.clone(),
    };
    let events = has_had_one.then_some(Kind::HostRevoked(revoked)).into_iter();
    Ok((joined.clone(), events.chain([Kind::HostJoined(joined)]).collect()))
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
    HostRevoked { host: host.to_owned(), through_ms: state.now().max(latest).0 }
}
