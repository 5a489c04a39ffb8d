//! The controllers that an agent knows of, and its connections to each.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use muster_proto::tls::{self, Credentials};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::{Address, MAX_MESSAGE_BYTES, format};
use tonic::transport::Channel;

pub type Client = ControllerClient<Channel>;

pub struct Controller {
    /// No other ever has it.
    pub index: usize,
    pub address: Address,
    /// Users' calls have a connection of their own, so that a flood cannot hold up the other.
    pub for_users: Client,
    pub for_node: Client,
    /// The newest format that its software knows, by its last answer.
    pub known_format: AtomicU32,
}

#[derive(Default)]
pub struct Controllers {
    pub all: Vec<Arc<Controller>>,
    next_index: usize,
}

impl Controllers {
    pub fn get(&self, index: usize) -> Option<Arc<Controller>> {
        self.all.iter().find(|it| it.index == index).cloned()
    }

    /// Adds those that are new, and returns them.
    pub fn add(
        &mut self,
        addresses: &[Address],
        credentials: &Credentials,
    ) -> Result<Vec<Arc<Controller>>, tls::Error> {
        let known = self.all.len();
        for address in addresses {
            if self.all.iter().all(|it| it.address != *address) {
                let dial = || {
                    let client = credentials.dial(&address.for_agents()).map(Client::new);
                    client.map(|it| it.max_decoding_message_size(MAX_MESSAGE_BYTES))
                };
                let (index, address) = (self.next_index, address.clone());
                self.all.push(Arc::new(Controller {
                    index,
                    address,
                    for_users: dial()?,
                    for_node: dial()?,
                    known_format: format::NEWEST.into(),
                }));
                self.next_index += 1;
            }
        }
        Ok(self.all[known..].to_vec())
    }
}
