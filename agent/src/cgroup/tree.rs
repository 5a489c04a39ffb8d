//! Finds the agent's own cgroups, and creates the parent cgroup of its jobs below them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;
use std::{fs, io};

use cgroups_rs::fs::hierarchies::{UNIFIED_MOUNTPOINT, is_cgroup2_unified_mode, mountinfo_self};
use nix::unistd::{AccessFlags, eaccess, geteuid};

use super::{GpuFilter, devices, get, set};
use crate::machine;
use crate::machine::topology::{Topology, parse_cpus};

/// For each cgroup controller, the folder under which new cgroups go, if the controller is usable.
/// On v2 all the folders are the same.
#[derive(Clone, PartialEq, prost::Message)]
pub struct CgroupTree {
    #[prost(bool, tag = "1")]
    pub(super) unified: bool,
    #[prost(string, optional, tag = "2")]
    pub(super) memory: Option<String>,
    #[prost(string, optional, tag = "3")]
    pub(super) cpu: Option<String>,
    #[prost(string, optional, tag = "4")]
    pub(super) cpuset: Option<String>,
    #[prost(string, optional, tag = "5")]
    pub(super) cpuacct: Option<String>,
    #[prost(string, optional, tag = "6")]
    pub(super) freezer: Option<String>,
    /// The CPUs that jobs can be pinned to, in topology order.
    #[prost(uint32, repeated, tag = "7")]
    cpus: Vec<u32>,
    /// How many of `cpus` each core has. In a job's tree this is empty unless the node declares one
    /// CPU for each core.
    #[prost(uint32, repeated, tag = "8")]
    cores: Vec<u32>,
    #[prost(string, optional, tag = "9")]
    pub(super) devices: Option<String>,
    /// A copy of `GpuFilter::visible`, in the tree of a job whose GPUs are filtered.
    #[prost(uint32, repeated, tag = "10")]
    pub visible_gpus: Vec<u32>,
}

/// Returns one sentence on the limits that an agent started by this process could not enforce, or
/// `None` if it could enforce all.
pub fn unenforced() -> Option<String> {
    let mut own = CgroupTree::own(None);
    if let Some(folder) = own.freezer.clone().filter(|_| own.unified) {
        // Only the root cgroup, which has no type, may hold processes and limit its children too.
        let is_root = get(&folder, "cgroup.type").is_empty();
        own.keep_controllers(&if is_root { get(&folder, "cgroup.controllers") } else { "".into() });
    }
    match (own.unenforced(), geteuid().is_root()) {
        (gap, true) => gap,
        (Some(gap), false) => Some(format!("Without root only your own jobs run, and {gap}")),
        (None, false) => Some("Without root only your own jobs run".into()),
    }
    .map(|gap| format!("{}{}.", gap[..1].to_uppercase(), &gap[1..]))
}

impl CgroupTree {
    /// Creates a cgroup called `name` below each of this process's own cgroups, or on v2 below
    /// `given`. A hierarchy in which that fails is left out.
    pub fn create_below_own(name: &str, given: Option<&str>) -> Self {
        let own = Self::own(given);
        let mut tree = own.clone();
        for (_, slot) in tree.slots() {
            *slot = slot.take().map(|own| format!("{own}/{name}")).filter(|folder| {
                fs::create_dir(folder)
                    .err()
                    .is_none_or(|error| error.kind() == ErrorKind::AlreadyExists)
            });
        }
        if !tree.unified {
            let parent = own.cpuset.unwrap_or_default();
            tree.cpuset.take_if(|folder| inherit_cpuset(&parent, folder).is_err());
        } else if let Some((parent, folder)) = own.freezer.zip(tree.freezer.clone()) {
            match delegate(&parent, &folder, given.is_some()) {
                Ok(()) => tree.keep_controllers(&get(&folder, "cgroup.subtree_control")),
                Err(_) => tree = Self::default(),
            }
        }
        let unified = tree.unified;
        tree.devices.take_if(|folder| !devices::can_deny(folder, unified));
        tree
    }

    /// Reads the topology of the CPUs that jobs may use, and records them for pinning if there is a
    /// cpuset.
    pub fn survey(&mut self, sysfs: &Path) -> Topology {
        let file = if self.unified { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        let held = self.cpuset.as_ref().and_then(|folder| parse_cpus(&get(folder, file)));
        let topology = Topology::read(sysfs, &held.clone().unwrap_or_else(machine::allowed_cpus));
        if held.is_some() {
            self.cpus = topology.numbers();
            self.cores = topology.cores();
        }
        topology
    }

    pub fn can_deny_devices(&self) -> bool {
        self.devices.is_some()
    }

    pub fn unenforced(&self) -> Option<String> {
        let what = match (&self.memory, &self.cpu, &self.cpuset) {
            (None, None, None) => "memory and CPU limits",
            (None, _, _) => "memory limits",
            (_, None, None) => "CPU limits",
            (Some(memory), _, _) => {
                let is_loose = !self.unified
                    && machine::has_swap()
                    && get(memory, "memory.memsw.limit_in_bytes").is_empty();
                return is_loose.then(|| "swap is not counted, for want of swapaccount=1".into());
            }
        };
        let why = match self.unified && self.freezer.is_some() {
            true => "this cgroup holds other processes or lacks the controllers",
            false => "no cgroup for them can be made here",
        };
        Some(format!("{what} are not enforced, because {why}"))
    }

    /// Returns the tree of the child cgroups called `name`.
    pub(super) fn below(&self, name: &str) -> Self {
        let mut tree = self.clone();
        for folder in tree.slots().into_iter().filter_map(|(_, slot)| slot.as_mut()) {
            *folder = format!("{folder}/{name}");
        }
        tree
    }

    /// Maps a share's CPU indexes to the machine's CPU numbers. Returns `None` if this tree does
    /// not pin.
    pub fn pinned(&self, indexes: &[u32]) -> Option<Vec<u32>> {
        let mut rest = self.cpus.as_slice();
        let declared: Vec<_> = match self.cores.is_empty() {
            true => rest.chunks(1).collect(),
            false => {
                self.cores.iter().map_while(|&threads| rest.split_off(..threads as usize)).collect()
            }
        };
        let cpus = indexes.iter().map(|&index| declared.get(index as usize).copied());
        Some(cpus.collect::<Option<Vec<_>>>()?.concat()).filter(|cpus| !cpus.is_empty())
    }

    /// A job is pinned to its CPUs, unless the node declares more CPUs than the machine has. In
    /// that case the job gets a CPU weight.
    pub(super) fn for_job(
        &self,
        indexes: &[u32],
        declared: u32,
        gpu_filter: Option<&GpuFilter>,
    ) -> Self {
        let mut tree = self.clone();
        match gpu_filter.filter(|_| self.can_deny_devices()) {
            Some(gpu_filter) => tree.visible_gpus.clone_from(&gpu_filter.visible),
            None => tree.devices = None,
        }
        if self.cores.len() != declared as usize {
            tree.cores.clear();
        }
        match tree.pinned(indexes).filter(|_| self.cpus.len() >= declared as usize) {
            Some(_) => Self { cpu: None, ..tree },
            None => tree.unpinned(),
        }
    }

    /// Drops both pinning and weights, for a site that does not constrain CPUs.
    pub(super) fn without_cpu_limits(self) -> Self {
        Self { cpu: None, ..self.unpinned() }
    }

    fn unpinned(self) -> Self {
        Self { cpuset: None, cpus: Vec::new(), cores: Vec::new(), ..self }
    }

    /// Enables the v2 controllers for child cgroups, so that they can have their own limits. On v1
    /// they always can.
    pub(super) fn pass_controllers_on(&self) -> io::Result<()> {
        let slots = V2_CONTROLLERS.into_iter().zip([&self.memory, &self.cpu, &self.cpuset]);
        for (controller, folder) in slots.filter(|_| self.unified) {
            let enable = |folder| set(folder, "cgroup.subtree_control", &format!("+{controller}"));
            folder.iter().try_for_each(enable)?;
        }
        Ok(())
    }

    pub(super) fn folders(&self) -> BTreeSet<&str> {
        let slots =
            [&self.memory, &self.cpu, &self.cpuset, &self.cpuacct, &self.freezer, &self.devices];
        slots.into_iter().flatten().map(String::as_str).collect()
    }

    /// Finds this process's cgroups, and keeps those in which it may create children.
    fn own(given: Option<&str>) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut tree = Self { unified: is_cgroup2_unified_mode(), ..Self::default() };
        let unified = tree.unified;
        let mounts = mountinfo_self();
        for (controller, slot) in tree.slots() {
            let folder = if unified {
                let path = given.or_else(|| membership(&memberships, ""));
                path.map(|path| format!("{UNIFIED_MOUNTPOINT}{path}"))
            } else {
                let has_it = |options: &[String]| options.iter().any(|option| option == controller);
                mounts.iter().filter(|mount| has_it(&mount.super_opts)).find_map(|mount| {
                    let path = Path::new(membership(&memberships, controller)?);
                    let folder = mount.mount_point.join(path.strip_prefix(&mount.mount_root).ok()?);
                    folder.into_os_string().into_string().ok()
                })
            };
            *slot = folder
                .map(|folder| folder.trim_end_matches('/').to_owned())
                .filter(|folder| eaccess(folder.as_str(), AccessFlags::W_OK).is_ok());
        }
        tree
    }

    fn slots(&mut self) -> [(&'static str, &mut Option<String>); 6] {
        [
            ("memory", &mut self.memory),
            ("cpu", &mut self.cpu),
            ("cpuset", &mut self.cpuset),
            ("cpuacct", &mut self.cpuacct),
            ("freezer", &mut self.freezer),
            ("devices", &mut self.devices),
        ]
    }

    /// Drops the v2 controllers that `enabled` does not list. CPU accounting, freezing and device
    /// filters need no controller.
    fn keep_controllers(&mut self, enabled: &str) {
        for (controller, slot) in self.slots() {
            if V2_CONTROLLERS.contains(&controller) {
                slot.take_if(|_| !enabled.split(' ').any(|name| name == controller));
            }
        }
    }
}

const V2_CONTROLLERS: [&str; 3] = ["memory", "cpu", "cpuset"];

/// A v2 cgroup can enable controllers for its children only while it holds no process, so the agent
/// moves to a leaf. If the cgroup was given, all the processes in it are moved.
fn delegate(parent: &str, folder: &str, is_given: bool) -> io::Result<()> {
    let leaf = Path::new(folder).join("agent");
    fs::create_dir_all(&leaf)?;
    let movers = if is_given { get(parent, "cgroup.procs") } else { "0".into() };
    movers.lines().try_for_each(|pid| set(&leaf, "cgroup.procs", pid))?;
    for controller in V2_CONTROLLERS {
        for level in [parent, folder] {
            // A controller that is refused here is missing when the caller reads the list back.
            let _ = set(level, "cgroup.subtree_control", &format!("+{controller}"));
        }
    }
    Ok(())
}

/// A new v1 cpuset is empty, and takes no process until it is given CPUs and memory nodes.
fn inherit_cpuset(parent: &str, folder: &str) -> io::Result<()> {
    set(folder, "cpuset.cpus", &get(parent, "cpuset.cpus"))?;
    set(folder, "cpuset.mems", &get(parent, "cpuset.mems"))?;
    set(folder, "cgroup.clone_children", "1")
}

/// Returns the path on the line of `/proc/PID/cgroup` that lists `controller`. Pass an empty name
/// for v2.
fn membership<'a>(lines: &'a str, controller: &str) -> Option<&'a str> {
    let path = lines.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    });
    // A cgroup outside this process's cgroup namespace is not under the mount.
    path.filter(|path| !path.starts_with("/.."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memberships_are_found_by_controller() {
        let lines = "3:cpuset:/a\n2:cpu,cpuacct:/b:c\n1:memory:/../x\n0::/d\n";
        let found = ["cpu", "cpuacct", "", "memory", "freezer"].map(|it| membership(lines, it));
        assert_eq!(found, [Some("/b:c"), Some("/b:c"), Some("/d"), None, None]);
    }

    #[test]
    fn indexes_count_the_cpus_that_the_agent_has() {
        let tree = CgroupTree { cpus: vec![2, 3, 8], ..CgroupTree::default() };
        assert_eq!(tree.for_job(&[0, 2], 3, None).pinned(&[0, 2]), Some(vec![2, 8]));
        assert_eq!(tree.for_job(&[0, 2], 4, None).pinned(&[0, 2]), None);
        assert_eq!(CgroupTree::default().for_job(&[0], 0, None).pinned(&[0]), None);
    }

    #[test]
    fn a_node_that_declares_a_cpu_for_each_core_gives_whole_cores() {
        let tree =
            CgroupTree { cpus: vec![0, 3, 1, 4, 2], cores: vec![2, 2, 1], ..CgroupTree::default() };
        let pinned = |declared| tree.for_job(&[1, 2], declared, None).pinned(&[1, 2]).unwrap();
        assert_eq!([pinned(3), pinned(4), pinned(5)], [vec![1, 4, 2], vec![3, 1], vec![3, 1]]);
    }
}
