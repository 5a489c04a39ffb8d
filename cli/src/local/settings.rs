//! Reads a site's configuration from disk, and makes one that fits this machine.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use muster_core::config::{self, Files, Note, Parsed, Place};
use muster_proto::v1::Config;
use rustix::fs::Access;

use super::{CONTROLLERS, LOGIN};

/// Each is a process on this machine.
const MOST_NODES: usize = 256;

/// Reads a `slurm.conf` and the files beside it. What is wrong with them is in the result.
pub fn read_config(path: &Path) -> Result<Parsed> {
    let mut parsed = config::inspect(path, Files { read: &mut read_bounded, glob: &matching });
    config::set_source(&mut parsed.config, &std::path::absolute(path)?);
    for (key, program) in config::named_programs(&parsed.config) {
        let Some(fault) = program_fault(key, Path::new(program)) else { continue };
        let named = parsed.supported.iter().find(|(_, it)| it.eq_ignore_ascii_case(key));
        let place = named.map_or_else(|| Place::whole(path), |(place, _)| place.clone());
        let effect = format!("names {program}, which {fault} on this host");
        parsed.notes.push(Note::warning(place, key, effect));
    }
    parsed.notes.sort_by_key(|note| note.kind);
    Ok(parsed)
}

fn program_fault(key: &str, program: &Path) -> Option<&'static str> {
    let found = match key {
        "Prolog" | "Epilog" => matching(program),
        _ => Vec::from_iter(program.exists().then(|| program.to_owned())),
    };
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    match found.is_empty() {
        true => Some("does not exist"),
        false => (!found.iter().all(runs)).then_some("cannot be run"),
    }
}

/// As a shell would find them, which leaves out hidden files.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten().collect()
}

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
