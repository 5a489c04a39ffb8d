//! An order for a node, as the core hands it to the controller.

use muster_proto::v1::order::Kind;

use crate::facts::PayloadNames;

/// An order. For a launch, the caller must still fetch the attachments in `payload` and add them.
#[derive(Debug)]
pub struct NodeOrder {
    pub order: Kind,
    pub payload: Option<PayloadNames>,
}

impl From<Kind> for NodeOrder {
    fn from(order: Kind) -> Self {
        Self { order, payload: None }
    }
}
