//! Keeps a controller's credentials current: its certificate, the revocations, and its peers'
//! addresses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_proto::Address;
use muster_proto::tls::PrivateKey;
use muster_slurm::config::certificate_lifetime;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::ControllerDaemon;
use crate::platform::Platform;

const CHECK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

impl ControllerDaemon {
    pub(super) fn lifetime(&self) -> Duration {
        certificate_lifetime(self.controller.replica.state().config())
    }

    /// Returns the members' addresses, as far as this controller's log knows them.
    pub(super) fn addresses(&self) -> Vec<Address> {
        self.controller.log.status().members.iter().filter_map(Address::of_member).collect()
    }

    /// Renews this controller's certificate if that is due. A controller signs its own, so a
    /// cluster that was off for longer than a certificate lasts still starts.
    pub(super) fn renew_if_due(&self) -> Result<()> {
        let credentials = &self.credentials;
        let lifetime = self.lifetime();
        if credentials.is_due(self.controller.platform.now().0, lifetime) {
            let key = PrivateKey::generate()?;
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
                self.credentials.set_revocations(hosts.await.revocations_since(known));
            }
        };
        let files = async {
            let mut kept = Vec::new();
            let mut log = self.controller.log.clone();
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

    /// Saves the members' addresses with the credentials, where a controller that has lost its log
    /// finds them.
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
