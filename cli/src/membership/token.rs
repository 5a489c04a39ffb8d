//! `muster token` and `muster revoke`: admit hosts to the cluster, and remove them.

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use clap::{Args, ValueEnum};
use muster_client::BlockingClient;
use muster_core::decide::{host_names, invitation_id, network, proof};
use muster_proto::tls;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{self, ClusterQuery, HostRole, HostsQuery, Invite, Reuse, reply};
use muster_slurm::syntax::{duration, hostlist};
use prost::Message;

use super::listing;
use crate::output::print;
use crate::request::execute;

const PREFIX: &str = "muster1.";

#[derive(Clone, Copy, ValueEnum)]
enum TokenRole {
    /// A compute or login host
    Node,
    /// As a node, and root there may also change the configuration and the hosts
    Console,
    /// A controller, whose host is a console too
    Controller,
}

#[derive(Args)]
pub struct TokenArgs {
    /// The hosts that may use it, once each unless it is reusable, such as c[01-16]
    #[arg(required_unless_present_any = ["list", "revoke"])]
    hosts: Option<String>,
    #[arg(long, value_enum, default_value = "node")]
    role: TokenRole,
    /// How long it lasts, written as for `sbatch --time`
    #[arg(long, value_name = "TIME", default_value = "1:00:00", value_parser = duration::parse_seconds)]
    lifetime: u64,
    /// For compute nodes that keep nothing: it works at every boot, until it is revoked
    #[arg(long, conflicts_with = "lifetime")]
    reusable: bool,
    /// Let a reusable token work from these networks, and not only from each node's own address
    #[arg(long, value_name = "CIDR", requires = "reusable", value_delimiter = ',', value_parser = parse_network)]
    network: Vec<String>,
    /// List the tokens that can still be used
    #[arg(long, exclusive = true)]
    list: bool,
    /// Revoke the token with this id. Hosts that have joined with it stay
    #[arg(long, value_name = "ID", exclusive = true)]
    revoke: Option<String>,
}

fn parse_network(text: &str) -> Result<String, String> {
    network(text).map(|network| network.to_string())
}

impl TokenArgs {
    pub fn run(self) -> Result<()> {
        let mut client = BlockingClient::connect()?;
        if self.list {
            let answer = listing::read(&mut client, HostsQuery { tokens: true })?;
            return print(listing::tokens(&answer.invitations));
        }
        if let Some(id) = self.revoke {
            return execute(&mut client, Action::RevokeInvitation(id)).map(drop);
        }
        let role = match self.role {
            TokenRole::Node => HostRole::Node,
            TokenRole::Console => HostRole::Console,
            TokenRole::Controller => HostRole::Controller,
        }
        .into();
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("no randomness: {error}"))?;
        let hosts = self.hosts.unwrap_or_default();
        let invite = Invite {
            proof: proof(&secret),
            role,
            hosts: hosts.clone(),
            lifetime_s: self.lifetime,
            reuse: self.reusable.then_some(Reuse { networks: self.network }),
        };
        let reply::Result::Invited(ca) = execute(&mut client, Action::Invite(invite))? else {
            bail!(muster_client::Error::UnexpectedReply);
        };
        if self.reusable {
            warn_of_unknown_nodes(&mut client, &hosts)?;
            let id = invitation_id(&proof(&secret));
            eprintln!("muster: this token is good until `muster token --revoke {id}`");
        }
        let controllers = client.controllers()?.into_iter();
        let token = v1::Token {
            ca_certificate: tls::to_der(&ca).context("the log has no CA")?.into(),
            secret: secret.into(),
            role,
            controllers: controllers.map(|it| format!("{}={}", it.name, it.address)).collect(),
        };
        print(format!("{PREFIX}{}\n", BASE64.encode(token.encode_to_vec())))
    }
}

fn warn_of_unknown_nodes(client: &mut BlockingClient, hosts: &str) -> Result<()> {
    let mut unknown = host_names(hosts).unwrap_or_default();
    for node in client.read(Subject::Cluster(ClusterQuery::default()))?.nodes {
        unknown.remove(&node.name);
    }
    let mut unknown = Vec::from_iter(unknown);
    hostlist::sort(&mut unknown);
    if !unknown.is_empty() {
        let names = hostlist::fold(unknown);
        eprintln!("muster: warning: these cannot join until they are configured as nodes: {names}");
    }
    Ok(())
}

/// Parses a token. White space is ignored, since a terminal or a mail may have wrapped the text.
pub fn parse(text: &str) -> Result<v1::Token> {
    let text = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
    let bytes = text.strip_prefix(PREFIX).and_then(|rest| BASE64.decode(rest).ok());
    let token = bytes.and_then(|bytes| v1::Token::decode(&bytes[..]).ok());
    let token = token.filter(|token| !token.controllers.is_empty());
    token.context("that is not the whole of what `muster token` prints")
}

#[derive(Args)]
pub struct RevokeArgs {
    /// A host list
    hosts: String,
}

impl RevokeArgs {
    pub fn run(self) -> Result<()> {
        execute(&mut BlockingClient::connect()?, Action::Revoke(self.hosts)).map(drop)
    }
}
