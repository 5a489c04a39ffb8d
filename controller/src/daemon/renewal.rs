//! Keeps a controller's credentials current: its certificate, whom it refuses, and where its peers are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_proto::Address;
use muster_proto::tls::Key;
use muster_slurm::config::certificate_lifetime;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Daemon;
use crate::service::World;

const CHECK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

impl Daemon {
    pub(super) fn lifetime(&self) -> Duration {
        certificate_lifetime(self.controller.replica.state().config())
    }

    /// The members, as far as this controller's log goes.
    pub(super) fn addresses(&self) -> Vec<Address> {
        self.controller.log.status().members.iter().filter_map(Address::of_member).collect()
    }

    /// A controller signs its own, so a cluster that was off for longer than they last still starts.
    pub(super) fn renew_if_due(&self) -> Result<()> {
        let (credentials, lifetime) = (&self.credentials, self.lifetime());
        if credentials.is_due(self.controller.world.now().0, lifetime) {
            let key = Key::generate()?;
            let certificate =
                self.authority.certify(credentials.identity(), &key.public(), lifetime)?;
            credentials.renew(&certificate, &key)?;
            info!("renewed this controller's certificate");
        }
        Ok(())
    }

    pub(super) async fn keep_credentials(self: Arc<Self>) {
        let revocations = async {
            loop {
                let known = self.credentials.revocations().revision;
                let hosts = self.controller.replica.when(|state| {
                    (state.hosts().revision() != known).then(|| state.hosts().clone())
                });
                self.credentials.set_revocations(hosts.await.revocations());
            }
        };
        let files = async {
            let (mut kept, mut log) = (Vec::new(), self.controller.log.clone());
            loop {
                if let Err(error) = self.renew_if_due().and(self.keep_addresses(&mut kept)) {
                    warn!("cannot keep the credentials current: {error}");
                    sleep(RETRY).await;
                }
                let _ = timeout(CHECK, log.changed()).await;
            }
        };
        tokio::join!(revocations, files);
    }

    /// They are what a controller that has lost its log goes by.
    fn keep_addresses(&self, kept: &mut Vec<Address>) -> Result<()> {
        let addresses = self.addresses();
        if *kept != addresses && self.controller.log.status().admitted {
            let folder = self.credentials.folder();
            if folder.controllers().ok().as_ref() != Some(&addresses) {
                block_in_place(|| folder.keep_controllers(&addresses))?;
            }
            *kept = addresses;
        }
        Ok(())
    }
}
