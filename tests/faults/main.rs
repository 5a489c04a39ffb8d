//! Recovery and overload, on real processes. Where it can, all of it runs in a sandbox.

mod bugs;
mod clients;
mod hosts;
mod index;
mod leases;
mod nodes;
mod overload;
mod repair;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::OnceLock;

use muster_chaos::real::Sandbox;

static SANDBOX: OnceLock<Sandbox> = OnceLock::new();

fn main() -> anyhow::Result<ExitCode> {
    let run = || {
        support::trials::run(&[
            hosts::TESTS,
            index::TESTS,
            repair::TESTS,
            nodes::TESTS,
            leases::TESTS,
            clients::TESTS,
            overload::TESTS,
            bugs::TESTS,
        ])
    };
    if let Some(obstacle) = Sandbox::obstacle() {
        eprintln!("the tests that need a sandbox are ignored: {obstacle}");
        return Ok(run());
    }
    Sandbox::enter(|sandbox| {
        SANDBOX.get_or_init(|| sandbox);
        Ok(run())
    })
}

fn is_sandboxed() -> bool {
    SANDBOX.get().is_some()
}
