//! `muster token` and `muster revoke`: which hosts may be a part of the cluster.

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use clap::{Args, ValueEnum};
use muster_client::Client;
use muster_core::decide::proof;
use muster_proto::tls;
use muster_proto::v1::command::Action;
use muster_proto::v1::{self, HostRole, Invite, reply};
use muster_slurm::syntax::duration;
use prost::Message;

use super::{execute, print};

const PREFIX: &str = "muster1.";

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    /// A compute or login host
    Node,
    /// As a node, and root there may also change the configuration and the hosts
    Console,
    /// A controller, whose host is a console too
    Controller,
}

#[derive(Args)]
pub struct Token {
    /// The hosts that may use it, once each, such as c[01-16]
    hosts: String,
    #[arg(long, value_enum, default_value = "node")]
    role: Role,
    /// How long it lasts, written as for `sbatch --time`
    #[arg(long, value_name = "TIME", default_value = "1:00:00", value_parser = duration::parse_seconds)]
    lifetime: u64,
}

impl Token {
    pub fn run(self) -> Result<()> {
        let role = match self.role {
            Role::Node => HostRole::Node,
            Role::Console => HostRole::Console,
            Role::Controller => HostRole::Controller,
        }
        .into();
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("no randomness: {error}"))?;
        let invite =
            Invite { proof: proof(&secret), role, hosts: self.hosts, lifetime_s: self.lifetime };
        let mut client = Client::connect()?;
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

/// It may have been wrapped on its way.
pub fn parse(text: &str) -> Result<v1::Token> {
    let text = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
    let bytes = text.strip_prefix(PREFIX).and_then(|rest| BASE64.decode(rest).ok());
    let token = bytes.and_then(|bytes| v1::Token::decode(&bytes[..]).ok());
    let token = token.filter(|token| !token.controllers.is_empty());
    token.context("that is not the whole of what `muster token` prints")
}

#[derive(Args)]
pub struct Revoke {
    /// A host list
    hosts: String,
}

impl Revoke {
    pub fn run(self) -> Result<()> {
        execute(&mut Client::connect()?, Action::Revoke(self.hosts)).map(drop)
    }
}
