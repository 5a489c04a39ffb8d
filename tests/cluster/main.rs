//! The product from end to end, on real processes.

mod accounts;
mod arrays;
mod failover;
mod filter;
mod gpus;
mod hooks;
mod identity;
mod jobs;
mod local;
mod mail;
mod reports;
mod steps;
mod steps_login;
mod steps_mpi;
mod steps_terminal;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    support::trials::run(&[
        accounts::TESTS,
        arrays::TESTS,
        failover::TESTS,
        filter::TESTS,
        gpus::TESTS,
        hooks::TESTS,
        identity::TESTS,
        jobs::TESTS,
        local::TESTS,
        mail::TESTS,
        reports::TESTS,
        steps::TESTS,
        steps_login::TESTS,
        steps_mpi::TESTS,
        steps_terminal::TESTS,
    ])
}
