//! `muster` itself: the daemons, and the commands that run a cluster.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "muster", version, about, arg_required_else_help = true)]
struct Arguments {}

pub fn main(args: Vec<OsString>) -> ExitCode {
    Arguments::parse_from(args);
    ExitCode::SUCCESS
}
