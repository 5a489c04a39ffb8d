//! The descriptors of all messages, as the build compiled them.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};

pub(crate) static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors"));
    DescriptorPool::decode(&descriptors[..]).expect("the build compiled these")
});

/// The descriptor of a message in the package `muster.v1`.
pub(crate) fn descriptor(name: &str) -> MessageDescriptor {
    POOL.get_message_by_name(&format!("muster.v1.{name}")).expect("it is in the package")
}
