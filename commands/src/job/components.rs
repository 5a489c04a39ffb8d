//! The components of a heterogeneous job, as a command line separates them.

use std::ffi::OsString;

use muster_client::console::Exit;
use muster_proto::v1::{JobSpec, Memory, Resources, memory};
use muster_slurm::limits::COMPONENTS;

use super::JobRequest;
use crate::options::{CommandSyntax, ScannedWord};

/// The word between two components.
pub const SEPARATOR: &str = ":";

/// Splits a command line at each separator that stands where its operands would begin.
pub fn split_components<'a, S>(
    command: &CommandSyntax<S>,
    mut words: &'a [OsString],
) -> Result<Vec<&'a [OsString]>, Exit> {
    let mut parts = Vec::new();
    loop {
        check_component_count(parts.len() + 1)?;
        let is_operand = |word: &ScannedWord<S>| matches!(word, ScannedWord::Operand(_));
        let operands = command.scan(words).flatten().filter(is_operand).count();
        let (options, operands) = words.split_at(words.len() - operands);
        match operands.split_first() {
            Some((first, rest)) if first == SEPARATOR => {
                parts.push(options);
                words = rest;
            }
            _ => return Ok(parts.into_iter().chain([words]).collect()),
        }
    }
}

pub fn check_component_count(count: usize) -> Result<(), Exit> {
    if count > COMPONENTS {
        return Err(Exit::error(format_args!("there may be at most {COMPONENTS} components")));
    }
    Ok(())
}

impl JobRequest {
    /// The request that the next component's options are applied to. As in Slurm, it keeps what
    /// concerns the whole job, and the memory for each node.
    pub fn next_component(&self) -> Self {
        let on_node = self.memory.get(&memory::Per::Node);
        let on_node = on_node.map(|(mib, _)| Memory { mib: *mib, per: memory::Per::Node.into() });
        Self {
            spec: JobSpec {
                partitions: Vec::new(),
                licenses: Vec::new(),
                gpu_bind: String::new(),
                mem_bind: String::new(),
                network: String::new(),
                ..self.spec.clone()
            },
            resources: Resources {
                distribution: self.resources.distribution.clone(),
                excluded_nodes: self.resources.excluded_nodes.clone(),
                memory: on_node.or(self.resources.memory),
                ..Resources::default()
            },
            clusters: self.clusters.clone(),
            name: self.name.clone(),
            work_dir: self.work_dir.clone(),
            ..Self::default()
        }
    }
}
