//! Shows that the checkers can fail, by planting bugs in a temporary copy of the source.
//!
//! The copy is built once, with each bug behind a switch, and then simulated with one switch on at a
//! time. Muster's own source never holds a bug or a switch.

mod bugs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bugs::STAGED;
pub use bugs::{BUGS, Bug};

/// The variable that names the bug to switch on.
const SWITCH: &str = "MUSTER_PLANTED_BUG";
/// With no bug switched on, the copy must pass this many seeds.
const CONTROL_SEEDS: u32 = 20;

/// The workspace that this was built from.
pub fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

impl Bug {
    /// Returns the text of the bug's file, with the bug added behind its switch.
    pub fn plant(&self, text: &str) -> Result<String> {
        let Self { name, file, find, replacement } = self;
        let count = text.matches(find).count();
        ensure!(count == 1, "{name} no longer applies: {file} has `{find}` {count} times");
        let is_on = format!("std::env::var_os({SWITCH:?}).is_some_and(|bug| bug == {name:?})");
        Ok(text.replace(find, &format!("(if {is_on} {{ {replacement} }} else {{ {find} }})")))
    }
}

/// Tries up to `seeds` seeds on each of the named bugs, or on all if none is named, and prints what
/// catches it. Returns whether all were caught.
pub fn hunt(seeds: u32, names: &[String]) -> Result<bool> {
    for name in names {
        ensure!(BUGS.iter().any(|bug| bug.name == name), "there is no bug named {name}");
    }
    let is_wanted = |bug: &&Bug| names.is_empty() || names.iter().any(|name| name == bug.name);
    let copy = tempfile::tempdir()?;
    let simulator = build(copy.path())?;
    let control = first_failure(&simulator, "", CONTROL_SEEDS)?;
    ensure!(control.is_none(), "with no bug planted, {}", control.unwrap_or_default());
    let mut all_caught = true;
    for Bug { name, .. } in BUGS.iter().filter(is_wanted) {
        let failure = match STAGED.iter().find(|(staged, _)| staged == name) {
            Some((_, scenario)) => stage(copy.path(), name, scenario)?,
            None => first_failure(&simulator, name, seeds)?,
        };
        all_caught &= failure.is_some();
        let outcome = failure.unwrap_or_else(|| "NOT CAUGHT".to_owned());
        println!("{name:32} {outcome:.130}");
    }
    Ok(all_caught)
}

fn target() -> PathBuf {
    source().join("target/planted")
}

fn cargo(copy: &Path, verb: &str) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args([verb, "--package", "muster-chaos", "--target-dir"]).arg(target()).current_dir(copy);
    cargo
}

fn build(copy: &Path) -> Result<PathBuf> {
    copy_tree(&source(), copy).context("cannot copy the source")?;
    for bug in BUGS {
        let file = copy.join(bug.file);
        fs::write(&file, bug.plant(&fs::read_to_string(&file).context(bug.file)?)?)?;
    }
    eprintln!("Building a copy with {} bugs, in {}", BUGS.len(), target().display());
    let built = cargo(copy, "build")
        .args(["--bins", "--test", "simulator"])
        .output()
        .context("cannot run cargo")?;
    let errors = String::from_utf8_lossy(&built.stderr);
    ensure!(built.status.success(), "the copy does not build:\n{errors}");
    Ok(target().join("debug/muster-chaos"))
}

fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let name = entry.file_name();
        if kind.is_file() {
            fs::copy(entry.path(), to.join(name))?;
        } else if kind.is_dir() && name != "target" && name != ".git" {
            copy_tree(&entry.path(), &to.join(name))?;
        }
    }
    Ok(())
}

fn first_failure(simulator: &Path, bug: &str, seeds: u32) -> Result<Option<String>> {
    failure(Command::new(simulator).args(["seeds", &seeds.to_string()]).env(SWITCH, bug))
}

/// Plays a scenario, which must pass without the bug.
fn stage(copy: &Path, bug: &str, scenario: &str) -> Result<Option<String>> {
    let play = |bug| {
        failure(
            cargo(copy, "test")
                .args(["--test", "simulator", "--", "--exact", scenario])
                .env(SWITCH, bug),
        )
    };
    ensure!(play("")?.is_none(), "with no bug planted, {scenario} fails");
    Ok(play(bug)?.map(|failure| format!("staged, {failure}")))
}

/// Runs the simulator, and returns the line that names the first failing seed and the rule that it
/// breaks.
fn failure(simulator: &mut Command) -> Result<Option<String>> {
    let run = simulator.output()?;
    let printed = String::from_utf8_lossy(&run.stdout);
    let failure = printed.lines().find(|line| line.starts_with("seed ")).map(str::to_owned);
    ensure!(run.status.success() == failure.is_none(), "the simulator ended with {}", run.status);
    Ok(failure)
}
