//! `muster join`: this host makes its keys, and has the cluster certify them. A host whose
//! certificate is still good keeps it.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use muster_commands::queries::refusals::refusal_text;
use muster_controller::data;
use muster_proto::tls::{Authority, Credentials, PrivateKey, Role};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::door_client::DoorClient;
use muster_proto::v1::{Grant, HostRole, JoinRequest, ProbeRequest, Token};
use muster_proto::{Address, tls};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{init, token};
use crate::host::{HostNameArgs, StateFolder, reset_controller_data};

const PATIENCE: Duration = Duration::from_secs(30);
/// The leader may take ten seconds to resolve a node's name and to listen for its earlier agent.
const LONGEST_TRY: Duration = Duration::from_secs(12);
/// How long a host that has a certificate tries to learn whether it is still good, and how long it
/// waits for each controller.
const CHECK_PATIENCE: Duration = Duration::from_secs(5);
const CHECK_TRY: Duration = Duration::from_secs(2);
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
        let mut controllers = Vec::from_iter(token.controllers.iter().flat_map(|it| it.parse()));
        let runtime = muster_client::runtime()?;
        let has_role = !is_controller || init::is_controller(&home, &me, self.naming.has_address());
        if let Some(held) = held_certificate(&home, &me, token.role()).filter(|_| has_role)
            && runtime.block_on(keeps(&held, &controllers))?
        {
            return Ok(());
        }
        // A host can use the token only once, so the local checks come before the request.
        home.create()?;
        if is_controller {
            data::must_be_stopped(&home.data())?;
        }
        let agent_key = PrivateKey::generate()?;
        let controller_key = PrivateKey::generate()?;
        let request = JoinRequest {
            secret: token.secret.clone(),
            host: me.name.clone(),
            agent_key: agent_key.public().into(),
            controller_key: controller_key.public().into(),
            ..JoinRequest::default()
        };
        let grant = runtime.block_on(ask(&token, &controllers, request))?;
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
        if Credentials::load(&home.of_agent())?.identity().host != me.name {
            home.of_agent().keep_alias(&me.name)?;
        }
        let units = if is_controller { "muster-controller muster-agent" } else { "muster-agent" };
        eprintln!("muster: {} has joined. Start or restart {units}", me.name);
        Ok(())
    }
}

/// The agent's certificate, if it has not expired and is of this name and role.
fn held_certificate(home: &StateFolder, me: &Address, role: HostRole) -> Option<Credentials> {
    let held = Credentials::load(&home.of_agent()).ok()?;
    let identity = held.identity();
    let is_named = identity.host == me.name || held.folder().alias().as_ref() == Some(&me.name);
    let wanted = if role == HostRole::Node { Role::Agent } else { Role::Console };
    let is_current = held.expires_ms() > jiff::Timestamp::now().as_millisecond();
    (is_named && identity.role == wanted && is_current).then_some(held)
}

/// Asks the leader whether a certificate has been revoked. If it has not, tells the user that the host
/// keeps it, and returns true. So does a host that finds no leader, which could not join anyway.
async fn keeps(held: &Credentials, invited_by: &[Address]) -> Result<bool> {
    let identity = held.identity();
    let known = held.folder().controllers().unwrap_or_default();
    let all = invited_by.iter().chain(known.iter().filter(|it| !invited_by.contains(it)));
    let dial = |it: &Address| held.dial(&it.for_agents()).map(ControllerClient::new);
    let mut clients = all.map(dial).collect::<Result<Vec<_>, _>>()?;
    // No list has this revision, so a leader sends its whole list.
    let request = ProbeRequest { revocations: Some(-1), ..ProbeRequest::default() };
    let deadline = Instant::now() + CHECK_PATIENCE;
    while Instant::now() < deadline {
        for client in &mut clients {
            let status = match timeout(CHECK_TRY, client.probe(request.clone())).await {
                Ok(Ok(status)) => status.into_inner(),
                Ok(Err(status)) if status.code() == Code::Unauthenticated => return Ok(false),
                _ => continue,
            };
            let Some(revoked) = status.revocations else { continue };
            if revoked.through_ms.get(&identity.host) >= Some(&identity.admitted_ms) {
                return Ok(false);
            }
            let members = Vec::from_iter(status.controllers.iter().flat_map(|it| it.parse()));
            let host = &identity.host;
            if known.iter().any(|it| members.contains(it)) {
                eprintln!("muster: {host} has joined already, so nothing was changed");
            } else {
                held.folder().keep_controllers(&members)?;
                eprintln!("muster: {host} now knows the new controllers. Restart muster-agent");
            }
            return Ok(true);
        }
        sleep(PAUSE).await;
    }
    eprintln!(
        "muster: warning: {} has joined already, and keeps its certificate. No leader answers, so \
         it is not known whether that has been revoked",
        identity.host
    );
    Ok(true)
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
        ensure!(
            Instant::now() < deadline,
            "no leader has taken the request ({})",
            failures.join("; ")
        );
        sleep(PAUSE).await;
    }
}
