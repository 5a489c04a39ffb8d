//! The controllers that an agent knows of, and its connections to each.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_proto::tls::{Credentials, DialFailure};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::trust_client::TrustClient;
use muster_proto::{Address, MAX_MESSAGE_BYTES, format, tls};
use tonic::transport::Channel;

pub type ControllerStub = ControllerClient<Channel>;

pub struct ControllerConnection {
    /// Identifies the controller. An index is never reused.
    pub index: usize,
    pub address: Address,
    /// Users' calls have their own connection, so that a flood cannot delay the node's session and
    /// probes.
    pub for_users: ControllerStub,
    pub(super) users_channel: Channel,
    pub for_node: ControllerStub,
    /// Shares the connection of `for_node`.
    pub trust: TrustClient<Channel>,
    /// The newest log format that the controller's software knows, from its last answer.
    pub known_format: AtomicU32,
    failure: Mutex<Option<DialFailure>>,
}

impl ControllerConnection {
    /// Why the last probe failed, if it did.
    pub(super) fn failure(&self) -> MutexGuard<'_, Option<DialFailure>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct KnownControllers {
    pub all: Vec<Arc<ControllerConnection>>,
    next_index: usize,
}

impl KnownControllers {
    pub fn get(&self, index: usize) -> Option<Arc<ControllerConnection>> {
        self.all.iter().find(|it| it.index == index).cloned()
    }

    /// Dials the addresses that are not yet known, and returns the new connections.
    pub fn add(
        &mut self,
        addresses: &[Address],
        credentials: &Credentials,
    ) -> Result<Vec<Arc<ControllerConnection>>, tls::Error> {
        let known = self.all.len();
        for address in addresses {
            if self.all.iter().all(|controller| controller.address != *address) {
                let stub =
                    |it| ControllerStub::new(it).max_decoding_message_size(MAX_MESSAGE_BYTES);
                let users_channel = credentials.dial(&address.for_agents())?;
                let node_channel = credentials.dial_with_slow_pings(&address.for_agents())?;
                let index = self.next_index;
                let address = address.clone();
                self.all.push(Arc::new(ControllerConnection {
                    index,
                    address,
                    for_users: stub(users_channel.clone()),
                    users_channel,
                    for_node: stub(node_channel.clone()),
                    trust: TrustClient::new(node_channel),
                    failure: Mutex::default(),
                    known_format: format::NEWEST.into(),
                }));
                self.next_index += 1;
            }
        }
        Ok(self.all[known..].to_vec())
    }
}
