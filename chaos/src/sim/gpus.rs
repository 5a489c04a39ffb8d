//! What a simulated node says of its GPUs with each heartbeat.

use muster_agent::node::NodeInput;
use muster_proto::v1::{GpuError, IdleGpus};

use super::{Sim, lock, pick};

/// The nodes from this index on have two GPUs.
const FIRST_WITH_GPUS: usize = 2;

impl Sim {
    /// A node's first GPU is always idle, and its second never is. Now and then one raises an Xid.
    pub(super) fn gpu_news(&self, node: usize) -> Vec<NodeInput> {
        if node < FIRST_WITH_GPUS {
            return Vec::new();
        }
        let mut rng = self.rng();
        let idle = IdleGpus { idle_ms: [(0, self.uptime().as_millis() as u64)].into(), age_ms: 0 };
        let error = (rng.u32(..16) == 0).then(|| GpuError {
            node: String::new(),
            gpu: Some(1),
            uuid: "GPU-1".into(),
            xid: pick(&mut rng, &[13, 48, 79]),
            attempt: lock(&self.machines[node]).running().first().map(|it| it.attempt.into()),
            time_ms: self.uptime().as_millis() as i64,
            count: 1,
        });
        [NodeInput::IdleGpus(idle)].into_iter().chain(error.map(NodeInput::GpuError)).collect()
    }
}
