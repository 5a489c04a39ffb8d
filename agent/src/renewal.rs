//! Keeps an agent's credentials current, from what the leader says: its certificate, whom it refuses,
//! and where the controllers are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_proto::tls::{Credentials, Key};
use muster_proto::v1::RenewRequest;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::link::{Link, Pace};
use crate::machine;

const CHECK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
/// Of a certificate's lifetime. Each agent waits a random part of this, so that all do not ask at once.
const SPREAD: u32 = 100;
const LONGEST_SPREAD: Duration = Duration::from_mins(1);

pub async fn keep(credentials: Credentials, link: Arc<Link>) {
    let mut kept = (link.addresses(), credentials.revocations().revision);
    loop {
        sleep(CHECK).await;
        let done = async {
            let now = (link.addresses(), credentials.revocations().revision);
            if now != kept {
                let (folder, revocations) =
                    (credentials.folder(), credentials.revocations().clone());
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

/// It goes by the leader's clock, which is the one that dates certificates.
async fn renew_if_due(credentials: &Credentials, link: &Link) -> Result<()> {
    let news = link.news();
    let now_ms = machine::now().0 - news.clock_ahead_ms;
    let Some(lifetime) = news.certificate_lifetime.filter(|it| credentials.is_due(now_ms, *it))
    else {
        return Ok(());
    };
    sleep(machine::part_of((lifetime / SPREAD).min(LONGEST_SPREAD))).await;
    let key = Key::generate()?;
    let request = &RenewRequest { key: key.public().into() };
    let ask = async |mut leader: crate::link::Client| leader.renew(request.clone()).await;
    let (_, renewal) = link.call(Pace::Prompt, ask).await?;
    block_in_place(|| credentials.renew(&renewal.get_ref().certificate, &key))?;
    info!("renewed this agent's certificate");
    Ok(())
}
