//! Renews the agent's certificate, and saves the revocation list and the controllers' addresses
//! when the leader changes them. It also logs a certificate that keeps the host out.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_proto::tls::{Credentials, PrivateKey};
use muster_proto::v1::RenewRequest;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{CallPace, ControllerLink};
use crate::machine;

const CHECK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
/// Before it renews, each agent waits a random time of up to the certificate's lifetime divided by
/// this, so that agents do not all ask at once.
const SPREAD: u32 = 100;
const LONGEST_SPREAD: Duration = Duration::from_mins(1);

pub async fn keep_current(credentials: Credentials, link: Arc<ControllerLink>) {
    let mut kept = (link.addresses(), credentials.revocations().revision);
    let mut logged = None;
    loop {
        sleep(CHECK).await;
        let fault = link.certificate_fault();
        if let Some(cause) = fault.as_ref().filter(|_| fault != logged) {
            warn!("cannot reach the cluster: {cause}");
        }
        logged = fault;
        let done = async {
            let now = (link.addresses(), credentials.revocations().revision);
            if now != kept {
                let folder = credentials.folder();
                let revocations = credentials.revocations().clone();
                block_in_place(|| {
                    folder.keep_controllers(&now.0).and(folder.keep_revocations(&revocations))
                })?;
                kept = now;
            }
            renew_if_due(&credentials, &link).await
        };
        if let Err(error) = done.await {
            warn!("cannot keep the credentials current: {error}");
            sleep(RETRY).await;
        }
    }
}

/// Uses the leader's clock, because the leader dates the certificates.
async fn renew_if_due(credentials: &Credentials, link: &ControllerLink) -> Result<()> {
    let leader_info = link.leader_info();
    let now_ms = machine::now().0 - leader_info.clock_ahead_ms;
    let Some(lifetime) =
        leader_info.certificate_lifetime.filter(|it| credentials.is_due(now_ms, *it))
    else {
        return Ok(());
    };
    sleep(machine::random_part_of((lifetime / SPREAD).min(LONGEST_SPREAD))).await;
    let key = PrivateKey::generate()?;
    let request = &RenewRequest { key: key.public().into() };
    let ask = async |mut leader: crate::link::ControllerStub| leader.renew(request.clone()).await;
    let (_, renewal) = link.call(CallPace::Prompt, ask).await?;
    block_in_place(|| credentials.renew(&renewal.get_ref().certificate, &key))?;
    info!("renewed this agent's certificate");
    Ok(())
}
