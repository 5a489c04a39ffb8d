//! The product from end to end, on real processes.

mod failover;
mod identity;
mod jobs;
mod local;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    support::trials::run(&[failover::TESTS, identity::TESTS, jobs::TESTS, local::TESTS])
}
