//! `muster token` and `muster revoke`: admit hosts to the cluster, and remove them.

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use clap::{Args, ValueEnum};
use muster_client::BlockingClient;
use muster_core::decide::proof;
use muster_proto::tls;
use muster_proto::v1::command::Action;
use muster_proto::v1::{self, HostRole, Invite, reply};
use muster_slurm::syntax::duration;
use prost::Message;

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
    /// The hosts that may use it, once each, such as c[01-16]
    hosts: String,
    #[arg(long, value_enum, default_value = "node")]
    role: TokenRole,
    /// How long it lasts, written as for `sbatch --time`
    #[arg(long, value_name = "TIME", default_value = "1:00:00", value_parser = duration::parse_seconds)]
    lifetime: u64,
}

impl TokenArgs {
    pub fn run(self) -> Result<()> {
        let role = match self.role {
            TokenRole::Node => HostRole::Node,
            TokenRole::Console => HostRole::Console,
            TokenRole::Controller => HostRole::Controller,
        }
        .into();
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("no randomness: {error}"))?;
        let invite =
            Invite { proof: proof(&secret), role, hosts: self.hosts, lifetime_s: self.lifetime };
        let mut client = BlockingClient::connect()?;
        let reply::Result::Invited(ca) = execute(&mut client, Action::Invite(invite))? else {
            bail!(muster_client::Error::UnexpectedReply);
        };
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
