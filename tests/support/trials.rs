//! Lists tests with what each needs of the machine. One that lacks it is reported as ignored.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

#[derive(Clone, Copy)]
pub enum TestNeeds {
    Nothing,
    Root,
    Cgroups,
    /// Root, and these programs.
    Programs(&'static [&'static str]),
    That(fn() -> bool),
}

impl TestNeeds {
    pub fn is_met(self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Root => nix::unistd::geteuid().is_root(),
            Self::Cgroups => muster_agent::unenforced().is_none(),
            Self::That(holds) => holds(),
            Self::Programs(names) => {
                Self::Root.is_met() && names.iter().all(|name| is_installed(name))
            }
        }
    }
}

pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).exists())
}

pub type Test = (&'static str, TestNeeds, fn());

/// `tests! { Root: a_function, Programs(&["ip"]): another, }`
#[macro_export]
macro_rules! tests {
    ($($needs:ident $(($programs:expr))?: $name:ident,)*) => {
        pub const TESTS: &[$crate::support::trials::Test] =
            &[$((stringify!($name), $crate::support::trials::TestNeeds::$needs $(($programs))?, $name)),*];
    };
}

pub fn run(modules: &[&[Test]]) -> ExitCode {
    let trials = modules.concat().into_iter().map(|(name, needs, test)| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!needs.is_met())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
