//! One binary for every command, chosen by the name it is called under or by its first argument.

mod allocator;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use muster_commands::{COMMANDS, CommandMain};

#[global_allocator]
static ALLOCATOR: allocator::ByProgram = allocator::ByProgram;

fn main() -> ExitCode {
    muster_controller::abort_on_panic();
    let mut args: Vec<OsString> = std::env::args_os().collect();
    for position in 0..args.len().min(2) {
        if let Some(main) = command(Path::new(&args[position])) {
            return main(args.split_off(position));
        }
    }
    muster::main(args)
}

fn command(word: &Path) -> Option<CommandMain> {
    let called = word.file_name()?;
    COMMANDS.iter().find(|it| called == it.name).map(|it| it.main)
}
