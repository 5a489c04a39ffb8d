//! Reads the machine's sockets, NUMA nodes and cores from sysfs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use muster_proto::v1::Hardware;

pub const SYSFS: &str = "/sys";

/// A CPU's position. Sockets and cores are identified by their first CPU, so that sorting puts
/// neighbours together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    pub socket: u32,
    pub numa_node: u32,
    pub core: u32,
    /// The kernel's number for the CPU.
    pub number: u32,
}

impl Cpu {
    /// A CPU that sysfs does not describe counts as a core of the first socket.
    pub fn read(sysfs: &Path, number: u32) -> Self {
        let folder = sysfs.join(format!("devices/system/cpu/cpu{number}"));
        let first_of = |file| read_cpus(&folder.join("topology").join(file)).first().copied();
        let numa_node = fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .flatten()
            .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        Self {
            socket: first_of("package_cpus_list").unwrap_or(0),
            numa_node: numa_node.unwrap_or(0),
            core: first_of("core_cpus_list").unwrap_or(number),
            number,
        }
    }
}

/// The CPUs that jobs may use, in the order in which a node numbers them.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    sysfs: PathBuf,
    cpus: Vec<Cpu>,
}

impl Topology {
    pub fn read(sysfs: &Path, usable: &[u32]) -> Self {
        let cpus = BTreeSet::from_iter(usable.iter().map(|&number| Cpu::read(sysfs, number)));
        Self { sysfs: sysfs.into(), cpus: cpus.into_iter().collect() }
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.cpus.iter().map(|cpu| cpu.number).collect()
    }

    /// How many threads each core has.
    pub fn cores(&self) -> Vec<u32> {
        self.cpus.chunk_by(|a, b| a.core == b.core).map(|core| core.len() as u32).collect()
    }

    fn domains(&self) -> impl Iterator<Item = &[Cpu]> {
        self.cpus.chunk_by(|a, b| (a.socket, a.numa_node) == (b.socket, b.numa_node))
    }

    /// Describes the CPUs. The caller fills in the memory and the GPUs.
    pub fn hardware(&self) -> Hardware {
        let threads = Vec::from_iter(BTreeSet::from_iter(self.cores()));
        Hardware {
            cpus: self.cpus.len() as u32,
            sockets: self.cpus.chunk_by(|a, b| a.socket == b.socket).count() as u32,
            threads_per_core: if let [threads] = threads[..] { threads } else { 1 },
            domains: self.domains().map(|domain| domain.len() as u32).collect(),
            ..Hardware::default()
        }
    }

    /// The indexes of the domains that are near the PCI device at `address`.
    pub fn domains_near(&self, address: &str) -> Vec<u32> {
        let near = cpus_near(&self.sysfs, address);
        let is_near = |domain: &[Cpu]| near.contains(&domain[0].number);
        self.domains().zip(0..).filter(|(domain, _)| is_near(domain)).map(|it| it.1).collect()
    }
}

/// The CPUs that are near the PCI device at `address`.
pub fn cpus_near(sysfs: &Path, address: &str) -> Vec<u32> {
    read_cpus(&sysfs.join(format!("bus/pci/devices/{address}/local_cpulist")))
}

/// The NUMA nodes that have memory. Their list has the form of a list of CPUs.
pub fn numa_nodes(sysfs: &Path) -> Vec<u32> {
    read_cpus(&sysfs.join("devices/system/node/has_memory"))
}

fn read_cpus(path: &Path) -> Vec<u32> {
    fs::read_to_string(path).ok().and_then(|list| parse_cpus(list.trim())).unwrap_or_default()
}

pub fn parse_cpus(list: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn write(sysfs: &TempDir, path: String, text: String) {
        let path = sysfs.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text + "\n").unwrap();
    }

    /// Makes a sysfs with even CPUs on one socket and odd CPUs on the other, and two NUMA nodes a
    /// socket. CPUs N and N+8 share a core.
    fn interleaved() -> TempDir {
        let sysfs = TempDir::new().unwrap();
        for cpu in 0..16 {
            let file = |name: &str| format!("devices/system/cpu/cpu{cpu}/{name}");
            let socket = Vec::from_iter((cpu % 2..16).step_by(2).map(|it| it.to_string()));
            write(&sysfs, file("topology/package_cpus_list"), socket.join(","));
            write(&sysfs, file("topology/core_cpus_list"), format!("{},{}", cpu % 8, cpu % 8 + 8));
            write(&sysfs, file(&format!("node{}", cpu % 4)), String::new());
        }
        write(&sysfs, "bus/pci/devices/0000:3b:00.0/local_cpulist".into(), "1,5,9,13".into());
        sysfs
    }

    fn shape(topology: &Topology) -> (u32, u32, u32, Vec<u32>) {
        let Hardware { cpus, sockets, threads_per_core, domains, .. } = topology.hardware();
        (cpus, sockets, threads_per_core, domains)
    }

    #[test]
    fn cpus_are_ordered_by_socket_numa_node_core_and_thread() {
        let sysfs = interleaved();
        let topology = Topology::read(sysfs.path(), &Vec::from_iter(0..16));
        assert_eq!(topology.numbers(), [0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15]);
        assert_eq!(shape(&topology), (16, 2, 2, vec![4; 4]));
        assert_eq!(topology.domains_near("0000:3b:00.0"), [2]);
        assert_eq!(topology.domains_near("0000:00:00.0"), [0_u32; 0]);
    }

    #[test]
    fn only_usable_cpus_count() {
        let topology = Topology::read(interleaved().path(), &[1, 3, 9]);
        assert_eq!((topology.numbers(), topology.cores()), (vec![1, 9, 3], vec![2, 1]));
        assert_eq!(shape(&topology), (3, 1, 1, vec![2, 1]));
    }

    #[test]
    fn with_no_sysfs_each_cpu_is_a_core() {
        let topology = Topology::read(TempDir::new().unwrap().path(), &[2, 3]);
        assert_eq!(shape(&topology), (2, 1, 1, vec![2]));
    }

    #[test]
    fn cpu_lists_may_have_gaps() {
        assert_eq!(parse_cpus("0-2,5,8-9"), Some(vec![0, 1, 2, 5, 8, 9]));
        assert_eq!(parse_cpus(""), None);
    }
}
