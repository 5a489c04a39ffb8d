//! Shows that the checkers can fail, by planting bugs in a temporary copy of the source.
//!
//! The copy is built once, with each bug behind a switch, and then simulated with one switch on at a
//! time. Muster's own source never holds a bug or a switch.

mod bugs;

pub use bugs::{BUGS, Bug};

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The variable that names the bug to switch on.
const SWITCH: &str = "MUSTER_PLANTED_BUG";
/// With no bug switched on, the copy must pass this many seeds.
const CONTROL_SEEDS: u32 = 20;

/// The workspace that this was built from.
pub fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

impl Bug {
    /// The text of its file, with the bug behind its switch.
    pub fn plant(&self, text: &str) -> Result<String> {
        let Self { name, file, find, replacement } = self;
        let count = text.matches(find).count();
        ensure!(count == 1, "{name} no longer applies: {file} has `{find}` {count} times");
        let is_on = format!("std::env::var_os({SWITCH:?}).is_some_and(|bug| bug == {name:?})");
        Ok(text.replace(find, &format!("(if {is_on} {{ {replacement} }} else {{ {find} }})")))
    }
}

/// Tries up to `seeds` seeds on each bug, and prints what catches it. Returns whether all were caught.
pub fn hunt(seeds: u32) -> Result<bool> {
    let simulator = build()?;
    let control = first_failure(&simulator, "", CONTROL_SEEDS)?;
    ensure!(control.is_none(), "with no bug planted, {}", control.unwrap_or_default());
    let mut all_caught = true;
    for Bug { name, .. } in BUGS {
        let failure = first_failure(&simulator, name, seeds)?;
        all_caught &= failure.is_some();
        let verdict = failure.unwrap_or_else(|| format!("NOT CAUGHT in {seeds} seeds"));
        println!("{name:32} {verdict:.130}");
    }
    Ok(all_caught)
}

fn build() -> Result<PathBuf> {
    let (copy, target) = (tempfile::tempdir()?, source().join("target/planted"));
    copy_tree(&source(), copy.path()).context("cannot copy the source")?;
    for bug in BUGS {
        let file = copy.path().join(bug.file);
        fs::write(&file, bug.plant(&fs::read_to_string(&file).context(bug.file)?)?)?;
    }
    eprintln!("Building a copy with {} bugs, in {}", BUGS.len(), target.display());
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--package", "muster-chaos", "--target-dir"]).arg(&target);
    let built = cargo.current_dir(&copy).output().context("cannot run cargo")?;
    let errors = String::from_utf8_lossy(&built.stderr);
    ensure!(built.status.success(), "the copy does not build:\n{errors}");
    Ok(target.join("debug/muster-chaos"))
}

fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, name) = (entry.file_type()?, entry.file_name());
        if kind.is_file() {
            fs::copy(entry.path(), to.join(name))?;
        } else if kind.is_dir() && name != "target" && name != ".git" {
            copy_tree(&entry.path(), &to.join(name))?;
        }
    }
    Ok(())
}

/// The line that names the first seed to fail, and the rule that it breaks.
fn first_failure(simulator: &Path, bug: &str, seeds: u32) -> Result<Option<String>> {
    let run =
        Command::new(simulator).args(["seeds", &seeds.to_string()]).env(SWITCH, bug).output()?;
    let printed = String::from_utf8_lossy(&run.stdout);
    let failure = printed.lines().find(|line| line.starts_with("seed ")).map(str::to_owned);
    ensure!(run.status.success() == failure.is_none(), "the simulator ended with {}", run.status);
    Ok(failure)
}
