//! `muster join`: this host makes its keys, and has the cluster certify them.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use muster_commands::queries::refusals::refusal_text;
use muster_controller::data;
use muster_proto::tls::{Authority, PrivateKey};
use muster_proto::v1::door_client::DoorClient;
use muster_proto::v1::{Grant, HostRole, JoinRequest, Token};
use muster_proto::{Address, tls};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::token;
use crate::host::{HostNameArgs, StateFolder, reset_controller_data};

const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_TRY: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(100);
const TOKEN_BYTES: u64 = 64 << 10;

#[derive(Args)]
pub struct JoinArgs {
    /// What `muster token` printed, or - to read it from standard input, which other users cannot see
    token: String,
    #[command(flatten)]
    naming: HostNameArgs,
    #[command(flatten)]
    home: StateFolder,
}

impl JoinArgs {
    pub fn run(self) -> Result<()> {
        let token = token::parse(&match &*self.token {
            "-" => io::read_to_string(io::stdin().take(TOKEN_BYTES))?,
            text => text.to_owned(),
        })?;
        let me = self.naming.address()?;
        let home = self.home;
        let ca = tls::to_pem(&token.ca_certificate);
        let is_controller = token.role() == HostRole::Controller;
        let known = home.of_agent().ca().ok().filter(|_| home.of_agent().has_certificate());
        ensure!(
            known.is_none_or(|known| known == ca),
            "this host belongs to another cluster. To give that up, move {} away",
            home.state.display()
        );
        // A host can use the token only once, so the local checks come before the request.
        home.create()?;
        if is_controller {
            data::must_be_stopped(&home.data())?;
        }
        let mut controllers = Vec::from_iter(token.controllers.iter().flat_map(|it| it.parse()));
        let agent_key = PrivateKey::generate()?;
        let controller_key = PrivateKey::generate()?;
        let request = JoinRequest {
            secret: token.secret.clone(),
            host: me.name.clone(),
            agent_key: agent_key.public().into(),
            controller_key: controller_key.public().into(),
        };
        let grant = muster_client::runtime()?.block_on(ask(&token, &controllers, request))?;
        if is_controller {
            controllers.retain(|it| it.name != me.name);
            controllers.push(me.clone());
            reset_controller_data(&home.data(), &me)?;
            let folder = home.of_controller();
            folder.keep_controllers(&controllers)?;
            Authority::from_pem(ca.clone(), &grant.ca_key)?.save(&folder)?;
            folder.install(&ca, &grant.controller_certificate, &controller_key)?;
        }
        home.of_agent().keep_controllers(&controllers)?;
        home.of_agent().install(&ca, &grant.agent_certificate, &agent_key)?;
        let units = if is_controller { "muster-controller muster-agent" } else { "muster-agent" };
        eprintln!("muster: {} has joined. Start or restart {units}", me.name);
        Ok(())
    }
}

async fn ask(token: &Token, controllers: &[Address], request: JoinRequest) -> Result<Grant> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let mut failures = Vec::new();
        for controller in controllers {
            let channel = tls::dial_as_guest(&token.ca_certificate, &controller.for_agents())?;
            match timeout(LONGEST_TRY, DoorClient::new(channel).join(request.clone())).await {
                Ok(Ok(grant)) => match grant.into_inner() {
                    Grant { refused: Some(refusal), .. } => bail!(refusal_text(&refusal)),
                    grant => return Ok(grant),
                },
                Ok(Err(status)) if status.code() == Code::InvalidArgument => bail!(status),
                Ok(Err(status)) => failures.push(format!("{controller}: {}", status.message())),
                Err(_) => failures.push(format!("{controller}: no answer")),
            }
        }
        ensure!(Instant::now() < deadline, "no leader was found ({})", failures.join("; "));
        sleep(PAUSE).await;
    }
}
