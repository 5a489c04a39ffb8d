//! The configuration that a local cluster is given: a site's file, or one that fits this machine.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use muster_core::config::{self, NoteKind, Parsed};
use muster_proto::v1::Config;

use super::{CONTROLLERS, LOGIN};

/// Each is a process on this machine.
const MOST_NODES: usize = 256;

pub fn parse_config(path: &Path) -> Result<Parsed> {
    let mut parsed = config::parse(path, &mut read_bounded)?;
    parsed.config.source = std::path::absolute(path)?.into_os_string().into_encoded_bytes().into();
    Ok(parsed)
}

/// Reads a `slurm.conf`, and says on standard error which of its settings have no effect.
pub fn read_any_config(path: &Path) -> Result<Config> {
    let Parsed { config, notes, .. } = parse_config(path)?;
    let (not_needed, unsupported): (Vec<_>, Vec<_>) =
        notes.iter().partition(|note| note.kind == NoteKind::NotNeeded);
    for note in unsupported {
        eprintln!("muster: warning: {note}");
    }
    if !not_needed.is_empty() {
        let subjects: Vec<_> =
            not_needed.iter().map(|note| note.subject.escape_debug().to_string()).collect();
        eprintln!("muster: not needed: {}", subjects.join(", "));
    }
    Ok(config)
}

/// As `read_any_config`, for a cluster that fits on one machine.
pub fn read_config(path: &Path) -> Result<Config> {
    let config = read_any_config(path)?;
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
    Ok(config)
}

/// One byte more than the parser accepts is enough for it to refuse the file.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(config::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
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
