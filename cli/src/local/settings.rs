//! The configuration of a local cluster: the limits on it, and the built-in default.

use anyhow::{Result, bail, ensure};
use muster_proto::v1::Config;
use muster_slurm::config;

use super::{CONTROLLERS, LOGIN};

/// Each node is an agent process on this machine.
const MOST_NODES: usize = 256;

/// Refuses a cluster that does not fit on one machine.
pub fn check_local(config: &Config) -> Result<()> {
    ensure!(
        config.nodes.len() <= MOST_NODES,
        "a local cluster may have {MOST_NODES} nodes, and this one has {}",
        config.nodes.len()
    );
    if let Some(node) =
        config.nodes.iter().find(|node| node.name == LOGIN || CONTROLLERS.contains(&&*node.name))
    {
        bail!("a local cluster uses the name {} itself, so no node can have it", node.name);
    }
    Ok(())
}

/// One node with this machine's CPUs and half of its memory, open to every user.
pub fn built_in_config() -> Result<Config> {
    let cpus = std::thread::available_parallelism()?.get() as u64;
    let memory_mib = nix::sys::sysinfo::sysinfo()?.ram_total() >> 21;
    let text = format!(
        "ClusterName=local\n\
         KillWait=5\n\
         SlurmdTimeout=30\n\
         DefMemPerCPU={}\n\
         NodeName=n1 CPUs={cpus} RealMemory={memory_mib}\n\
         PartitionName=main Nodes=ALL Default=YES\n",
        (memory_mib / cpus).clamp(1, 1024),
    );
    Ok(config::parse_alone("the built-in configuration", &text)?.config)
}
