//! The product from end to end, on real processes.

mod browser;
mod jobs;
mod reports;
mod rest;
mod site;
#[path = "../support/mod.rs"]
mod support;
mod web;

fn main() -> std::process::ExitCode {
    support::trials::run(&[
        site::accounts::TESTS,
        jobs::arrays::TESTS,
        site::administration::TESTS,
        site::backup::TESTS,
        site::configuration::TESTS,
        site::dry_run::TESTS,
        jobs::components::TESTS,
        jobs::containers::TESTS,
        jobs::enforcement::TESTS,
        site::failover::TESTS,
        site::filter::TESTS,
        jobs::gpu_use::TESTS,
        jobs::gpus::TESTS,
        site::goodput::TESTS,
        site::hooks::TESTS,
        site::hosts::TESTS,
        site::identity::TESTS,
        site::import::TESTS,
        jobs::json::TESTS,
        jobs::batch::TESTS,
        jobs::kindness::TESTS,
        jobs::launch::TESTS,
        site::local::TESTS,
        site::lua::TESTS,
        site::mail::TESTS,
        site::monitoring::TESTS,
        site::names::TESTS,
        site::periods::TESTS,
        jobs::postmortem::TESTS,
        site::power::TESTS,
        site::priorities::TESTS,
        site::programs::TESTS,
        site::suspects::TESTS,
        site::trust::TESTS,
        site::undo::TESTS,
        reports::TESTS,
        rest::TESTS,
        site::shadow::TESTS,
        jobs::steps::TESTS,
        jobs::steps_files::TESTS,
        jobs::steps_login::TESTS,
        jobs::steps_mpi::TESTS,
        jobs::steps_terminal::TESTS,
        jobs::survival::TESTS,
        jobs::topology::TESTS,
        jobs::variables::TESTS,
        jobs::private_dirs::TESTS,
        jobs::x11::TESTS,
        web::TESTS,
    ])
}
