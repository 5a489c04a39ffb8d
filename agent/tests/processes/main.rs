//! Real agents, supervisors and jobs, under controllers that the tests play.
//!
//! This binary is also the agent and the supervisor, as `muster` is.

mod access;
mod client;
mod confinement;
mod controller;
mod gpus;
mod hooks;
mod jobs;
mod leases;
mod memory;
mod old_kernel;
mod reboot;
mod recovery;
mod relay;
mod rig;
mod steps;
mod streams;
mod terms;

use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

/// What a test needs of the machine. Without it, the test is reported as ignored.
#[derive(Clone, Copy)]
pub enum Requirement {
    Nothing,
    Root,
    Cgroups,
    Mounts,
    /// Cgroups, mounts, a temporary folder in which devices work, and a C compiler.
    Devices,
    /// Cgroup v2, in a mount namespace if the machine uses v1.
    Unified,
}

impl Requirement {
    fn is_met(self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Root => nix::unistd::geteuid().is_root(),
            Self::Cgroups => muster_agent::unenforced().is_none(),
            Self::Devices => {
                let probe = "mknod null c 1 3 && : <null && cc --version";
                let folder = tempfile::tempdir().unwrap();
                let probe = Command::new("sh").args(["-c", probe]).current_dir(&folder).output();
                Self::Cgroups.is_met()
                    && Self::Mounts.is_met()
                    && probe.is_ok_and(|it| it.status.success())
            }
            Self::Unified => {
                let probe = "test -w /sys/fs/cgroup$(sed -n s/^0:://p /proc/self/cgroup)";
                let probe = old_kernel::on_cgroup_v2().args(["sh", "-c", probe]).output();
                probe.is_ok_and(|it| it.status.success())
            }
            Self::Mounts => {
                let unshare = Command::new("unshare").args(["--mount", "true"]).output();
                unshare.is_ok_and(|unshare| unshare.status.success())
            }
        }
    }
}

pub type Test = (&'static str, Requirement, fn());

#[macro_export]
macro_rules! tests {
    ($($needs:ident: $name:ident,)*) => {
        pub const TESTS: &[$crate::Test] = &[$((stringify!($name), $crate::Requirement::$needs, $name)),*];
    };
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().collect();
    match &Vec::from_iter(words.iter().skip(1).map(String::as_str))[..] {
        ["supervise", folder] => muster_agent::supervise(Path::new(folder)),
        ["be-agent", folder, host, addresses @ ..] => {
            rig::be_agent(Path::new(folder), host, addresses)
        }
        ["be-caller", folder, host, what] => access::be_caller(Path::new(folder), host, what),
        ["be-login", folder] => gpus::be_login(Path::new(folder)),
        _ => {
            let tests = [
                jobs::TESTS,
                confinement::TESTS,
                memory::TESTS,
                old_kernel::TESTS,
                reboot::TESTS,
                recovery::TESTS,
                relay::TESTS,
                steps::TESTS,
                streams::TESTS,
                access::TESTS,
                terms::TESTS,
                leases::TESTS,
                hooks::TESTS,
                gpus::TESTS,
            ]
            .concat();
            let trials = tests.into_iter().map(|(name, needs, test)| {
                let run = move || {
                    test();
                    Ok(())
                };
                Trial::test(name, run).with_ignored_flag(!needs.is_met())
            });
            libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
        }
    }
}
