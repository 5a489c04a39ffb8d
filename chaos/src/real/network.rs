//! Hosts on a bridge, each in its own network namespace, and the nftables rules that partition them.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use nix::sched::{CloneFlags, setns, unshare};

use super::tool;

/// Controllers listen on this port and the next.
pub const PORT: u16 = 6817;

/// A network namespace. It lasts while a descriptor or a process holds it, so it needs no cleaning up.
#[derive(Clone)]
struct NetworkNamespace(Arc<File>);

impl NetworkNamespace {
    fn new() -> Result<Self> {
        let enter = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(Self(Arc::new(File::open("/proc/thread-self/ns/net")?)))
        };
        std::thread::spawn(enter).join().expect("it does not panic")
    }

    fn place(&self, command: &mut Command) {
        let file = self.0.clone();
        // SAFETY: this is one system call, which neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(setns(&*file, CloneFlags::CLONE_NEWNET)?)) };
    }

    fn run(&self, program: &str, words: &str) -> Result<()> {
        let mut command = Command::new(program);
        self.place(command.args(words.split(' ')));
        tool(&mut command).map(drop)
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// What is dropped between one host and others.
#[derive(Clone, Copy, Debug)]
pub enum NetworkCut {
    Both,
    /// Every packet to the host. What the host sends still arrives, until TCP gives up.
    PacketsIn,
    PacketsOut,
    /// The others' connections to the host. The host's own connections to them still work.
    CallsIn,
    CallsOut,
}

impl NetworkCut {
    pub const ONE_WAY: [Self; 4] =
        [Self::PacketsIn, Self::PacketsOut, Self::CallsIn, Self::CallsOut];
}

pub struct BridgeNetwork {
    hosts: BTreeMap<String, (Ipv4Addr, NetworkNamespace)>,
    partitions: AtomicU64,
    _bridge: NetworkNamespace,
}

/// A network partition, which lasts until `heal` is called.
#[must_use]
pub struct NetworkPartition(NetworkNamespace, String);

impl BridgeNetwork {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let bridge = NetworkNamespace::new()?;
        let mut hosts = BTreeMap::new();
        bridge.run("ip", "link add name hub up type bridge")?;
        for (number, name) in (1..u8::MAX).zip(names) {
            let address = Ipv4Addr::new(192, 0, 2, number);
            let host = NetworkNamespace::new()?;
            let peer = format!("peer name eth0 netns {}", host.path());
            bridge
                .run("ip", &format!("link add name port{number} up master hub type veth {peer}"))?;
            host.run("ip", &format!("address add {address}/24 dev eth0"))?;
            host.run("ip", "link set eth0 up")?;
            host.run("ip", "link set lo up")?;
            hosts.insert(name.to_owned(), (address, host));
        }
        Ok(Self { hosts, partitions: AtomicU64::new(0), _bridge: bridge })
    }

    pub fn address(&self, host: &str) -> Ipv4Addr {
        self.hosts[host].0
    }

    /// Makes the command run in this host's namespace.
    pub fn place(&self, host: &str, command: &mut Command) {
        self.hosts[host].1.place(command);
    }

    pub fn part(&self, host: &str, others: &[&str], cut: NetworkCut) -> Result<NetworkPartition> {
        let others: Vec<_> = others.iter().map(|name| self.address(name).to_string()).collect();
        let from = format!("ip saddr {{ {} }}", others.join(", "));
        let to = format!("ip daddr {{ {} }}", others.join(", "));
        let calls = format!("tcp dport {PORT}-{}", PORT + 1);
        let rules = match cut {
            NetworkCut::Both => vec![("input", from), ("output", to)],
            NetworkCut::PacketsIn => vec![("input", from)],
            NetworkCut::PacketsOut => vec![("output", to)],
            NetworkCut::CallsIn => vec![("input", format!("{from} {calls}"))],
            NetworkCut::CallsOut => vec![("output", format!("{to} {calls}"))],
        };
        let chain = |(hook, packets): &(&str, String)| {
            format!("chain on_{hook} {{ type filter hook {hook} priority 0; {packets} drop; }}; ")
        };
        let table = format!("table inet cut{}", self.partitions.fetch_add(1, Ordering::Relaxed));
        let namespace = self.hosts[host].1.clone();
        namespace
            .run("nft", &format!("{table} {{ {}}}", String::from_iter(rules.iter().map(chain))))?;
        Ok(NetworkPartition(namespace, table))
    }
}

impl NetworkPartition {
    pub fn heal(self) -> Result<()> {
        self.0.run("nft", &format!("delete {}", self.1))
    }
}
