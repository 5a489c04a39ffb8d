//! The product from end to end, on real processes.

mod accounts;
mod arrays;
mod backup;
mod browser;
mod configuration;
mod enforcement;
mod failover;
mod filter;
mod gpus;
mod hooks;
mod hosts;
mod identity;
mod import;
mod jobs;
mod json;
mod kindness;
mod local;
mod mail;
mod monitoring;
mod names;
mod reports;
mod steps;
mod steps_login;
mod steps_mpi;
mod steps_terminal;
#[path = "../support/mod.rs"]
mod support;
mod variables;
mod web;

fn main() -> std::process::ExitCode {
    support::trials::run(&[
        accounts::TESTS,
        arrays::TESTS,
        backup::TESTS,
        configuration::TESTS,
        enforcement::TESTS,
        failover::TESTS,
        filter::TESTS,
        gpus::TESTS,
        hooks::TESTS,
        hosts::TESTS,
        identity::TESTS,
        import::TESTS,
        json::TESTS,
        jobs::TESTS,
        kindness::TESTS,
        local::TESTS,
        mail::TESTS,
        monitoring::TESTS,
        names::TESTS,
        reports::TESTS,
        steps::TESTS,
        steps_login::TESTS,
        steps_mpi::TESTS,
        steps_terminal::TESTS,
        variables::TESTS,
        web::TESTS,
    ])
}
