//! A site's `TaskProlog` and `TaskEpilog`, and a user's `--task-prolog` and `--task-epilog`. All run as
//! the user and inside the job.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use muster_proto::v1::{Outcome, Payload, outcome};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{check, command};
use crate::supervisor::environment::Variables;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::start::TaskSetup;
use crate::supervisor::{environment, sys};

const OUTPUT_BYTES: u64 = 1 << 20;
const CONTEXT: &str = "SLURM_SCRIPT_CONTEXT";

/// Runs `TaskProlog` and then the user's program, from the process of a script or a task. If one
/// fails, that process ends with code 1.
pub fn prolog(
    job: &LaunchedJob,
    of_user: &[u8],
    variables: &mut Variables,
) -> Result<(), StartFault> {
    let programs = [("TaskProlog", job.hooks.task_prolog.as_bytes()), ("--task-prolog", of_user)];
    let mut programs = programs.into_iter().filter(|(_, program)| !program.is_empty());
    programs.try_for_each(|(name, program)| run_prolog(job, name, path(program), variables))
}

fn path(program: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(program))
}

/// A user's program is looked for in the working directory before `PATH`.
fn located(program: &Path) -> PathBuf {
    std::path::absolute(program)
        .ok()
        .filter(|file| file.is_file())
        .unwrap_or_else(|| program.into())
}

fn run_prolog(
    job: &LaunchedJob,
    name: &str,
    program: &Path,
    variables: &mut Variables,
) -> Result<(), StartFault> {
    let mut given = variables.clone();
    environment::find_commands_first(job, &mut given);
    let output = capture(name, &located(program), &given).map_err(|detail| {
        StartFault(Box::new(Outcome {
            kind: outcome::Kind::Ran.into(),
            exit_code: 1,
            detail,
            ..<_>::default()
        }))
    })?;
    let printed = apply_output(&output, variables);
    let mut stdout = io::stdout();
    let written = stdout.write_all(&printed).and_then(|()| stdout.flush());
    written.or_fault(StartFault::job, format!("cannot print for {name}"))
}

/// Returns the program's output. The output goes to a memfd, because a daemon that the program
/// starts would keep a pipe open.
fn capture(name: &str, program: &Path, variables: &Variables) -> Result<Vec<u8>, String> {
    let mut output = Vec::new();
    let mut run = || {
        let file = File::from(memfd_create("task-prolog", MFdFlags::MFD_CLOEXEC)?);
        let mut command = command(program, variables);
        let status = command.env(CONTEXT, "prolog_task").stdout(file.try_clone()?).status()?;
        match file.metadata()?.len() {
            length @ ..=OUTPUT_BYTES => output.resize(length as usize, 0),
            _ => return Err(io::Error::other(format!("it wrote over {OUTPUT_BYTES} bytes"))),
        }
        file.read_exact_at(&mut output, 0).map(|()| status)
    };
    check(name, program, run()).map(|()| output)
}

/// Applies the `export` and `unset` lines to `variables`, and returns the text of the `print`
/// lines.
fn apply_output(output: &[u8], variables: &mut Variables) -> Vec<u8> {
    let mut printed = Vec::new();
    for line in output.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start) {
        if let Some(text) = line.strip_prefix(b"print ") {
            printed.extend([text.trim_ascii_start(), b"\n"].concat());
        } else if let Some(entry) = line.strip_prefix(b"export ") {
            let exported = environment::parse([entry.trim_ascii_start()]).into_iter();
            variables.extend(exported.map(|(name, value)| (name.trim_ascii().into(), value)));
        } else if let Some(name) = line.strip_prefix(b"unset ") {
            variables.remove(name.trim_ascii());
        }
    }
    printed
}

/// What the supervisor keeps in order to run the epilogs of tasks.
pub struct TaskEpilog {
    payload: Payload,
    of_user: Vec<u8>,
}

impl TaskEpilog {
    pub fn prepare(job: &LaunchedJob, payload: &Payload, of_user: &[u8]) -> Option<Self> {
        let kept = || Payload { environment: payload.environment.clone(), ..Payload::default() };
        let is_needed = !job.hooks.task_epilog.is_empty() || !of_user.is_empty();
        is_needed.then(|| Self { payload: kept(), of_user: of_user.into() })
    }

    /// Runs the user's program, and executes `TaskEpilog`. `compose` rebuilds the task's variables from those that the task
    /// inherited.
    pub fn run(
        &self,
        setup: &TaskSetup,
        work_dir: &Path,
        compose: impl FnOnce(Variables, &Payload) -> Variables,
    ) -> Result<Infallible, StartFault> {
        let Self { payload, of_user } = self;
        let program = &setup.job.hooks.task_epilog;
        let account = setup.become_owner(payload, || Ok(()))?;
        let mut variables = compose(setup.inherit(payload, account)?, payload);
        variables.insert(CONTEXT.into(), "epilog_task".into());
        environment::find_commands_first(setup.job, &mut variables);
        setup.enter_work_dir(work_dir, &mut variables)?;
        if !of_user.is_empty() {
            // As in Slurm, an epilog's failure changes nothing.
            let _ = command(&located(path(of_user)), &variables).status();
        }
        if program.is_empty() {
            sys::exit(0);
        }
        let errno =
            setup.execute(payload, program.as_ref(), vec![program.clone().into()], &variables)?;
        Err(StartFault::job(errno))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_export_unset_and_print() {
        let mut variables = environment::parse([&b"A=1"[..], b"B=2"]);
        let output =
            b"noise\n  export C = x=y z\nexport =1\nexport D\nunset A \nprint a  b\nprint last";
        assert_eq!(apply_output(output, &mut variables), b"a  b\nlast\n");
        assert_eq!(variables, environment::parse([&b"B=2"[..], b"C= x=y z"]));
    }
}
