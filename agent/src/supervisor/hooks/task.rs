//! `TaskProlog` and `TaskEpilog`: a site's programs, run as the user and inside the job.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use muster_proto::v1::{Outcome, Payload, outcome};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{check, command};
use crate::supervisor::environment;
use crate::supervisor::environment::Variables;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::start::TaskSetup;

const OUTPUT_BYTES: u64 = 1 << 20;
const CONTEXT: &str = "SLURM_SCRIPT_CONTEXT";

/// Runs `TaskProlog` from the process of a script or a task. If it fails, that process ends with
/// code 1.
pub fn prolog(job: &LaunchedJob, variables: &mut Variables) -> Result<(), StartFault> {
    if job.hooks.task_prolog.is_empty() {
        return Ok(());
    }
    let mut given = variables.clone();
    environment::find_commands_first(job, &mut given);
    let output = capture(job.hooks.task_prolog.as_ref(), &given).map_err(|detail| {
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
    written.or_fault(StartFault::job, "cannot print for TaskProlog")
}

/// Returns the program's output. The output goes to a memfd, because a daemon that the program
/// starts would keep a pipe open.
fn capture(program: &Path, variables: &Variables) -> Result<Vec<u8>, String> {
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
    check("TaskProlog", program, run()).map(|()| output)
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

/// The part of a payload that the supervisor keeps in order to run `TaskEpilog`.
pub struct TaskEpilog(Payload);

impl TaskEpilog {
    pub fn prepare(job: &LaunchedJob, payload: &Payload) -> Option<Self> {
        let kept = || Payload { environment: payload.environment.clone(), ..Payload::default() };
        (!job.hooks.task_epilog.is_empty()).then(|| Self(kept()))
    }

    /// Executes `TaskEpilog`. `compose` rebuilds the task's variables from those that the task
    /// inherited.
    pub fn run(
        &self,
        setup: &TaskSetup,
        work_dir: &Path,
        compose: impl FnOnce(Variables, &Payload) -> Variables,
    ) -> Result<Infallible, StartFault> {
        let Self(payload) = self;
        let program = &setup.job.hooks.task_epilog;
        let account = setup.become_owner(payload, || Ok(()))?;
        let mut variables = compose(setup.inherit(payload, account)?, payload);
        variables.insert(CONTEXT.into(), "epilog_task".into());
        environment::find_commands_first(setup.job, &mut variables);
        setup.enter_work_dir(work_dir, &mut variables)?;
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
