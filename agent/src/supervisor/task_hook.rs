//! `TaskProlog` and `TaskEpilog`: a site's programs, run as the user and inside the job.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use muster_proto::v1::{Outcome, Payload, outcome};
use rustix::fs::{MemfdFlags, memfd_create};

use super::environment::{self, Variables};
use super::job::{Blame, Fault, Job};
use super::node_hook::check;
use super::start::Start;
use super::sys;

pub const EPILOG_LIMIT: Duration = Duration::from_secs(60);
const OUTPUT_BYTES: u64 = 1 << 20;
const CONTEXT: &str = "SLURM_SCRIPT_CONTEXT";

/// Runs in the process of a script or a task, which fails with code 1 if this does.
pub fn prolog(job: &Job, variables: &mut Variables) -> Result<(), Fault> {
    if job.hooks.task_prolog.is_empty() {
        return Ok(());
    }
    let mut given = variables.clone();
    job.find_commands_first(&mut given);
    let output = capture(job.hooks.task_prolog.as_ref(), &given).map_err(|detail| {
        Fault(Box::new(Outcome {
            kind: outcome::Kind::Ran.into(),
            exit_code: 1,
            detail,
            ..<_>::default()
        }))
    })?;
    let printed = obey(&output, variables);
    let mut stdout = io::stdout();
    let written = stdout.write_all(&printed).and_then(|()| stdout.flush());
    written.blame(Fault::job, "cannot print for TaskProlog")
}

/// Its output goes to a file, since a daemon that it starts would keep a pipe open.
fn capture(program: &Path, variables: &Variables) -> Result<Vec<u8>, String> {
    let mut output = Vec::new();
    let mut run = || {
        let file = File::from(memfd_create("task-prolog", MemfdFlags::CLOEXEC)?);
        let mut command = sys::command(program, variables);
        let status = command.env(CONTEXT, "prolog_task").stdout(file.try_clone()?).status()?;
        match file.metadata()?.len() {
            length @ ..=OUTPUT_BYTES => output.resize(length as usize, 0),
            _ => return Err(io::Error::other(format!("it wrote over {OUTPUT_BYTES} bytes"))),
        }
        file.read_exact_at(&mut output, 0).map(|()| status)
    };
    check("TaskProlog", program, run()).map(|()| output)
}

/// Returns what is to be printed.
fn obey(output: &[u8], variables: &mut Variables) -> Vec<u8> {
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

/// What a supervisor keeps of a payload, to run `TaskEpilog` with.
pub struct TaskEpilog(Payload);

impl TaskEpilog {
    pub fn prepare(job: &Job, payload: &Payload) -> Option<Self> {
        let kept = || Payload { environment: payload.environment.clone(), ..Payload::default() };
        (!job.hooks.task_epilog.is_empty()).then(|| Self(kept()))
    }

    /// `compose` makes the task's variables again, from those that it inherited.
    pub fn run(
        &self,
        start: &Start,
        work_dir: &Path,
        compose: impl FnOnce(Variables, &Payload) -> Variables,
    ) -> Result<Infallible, Fault> {
        let (Self(payload), program) = (self, &start.job.hooks.task_epilog);
        let account = start.become_owner(payload, || Ok(()))?;
        let mut variables = compose(start.inherit(payload, account)?, payload);
        variables.insert(CONTEXT.into(), "epilog_task".into());
        start.job.find_commands_first(&mut variables);
        start.settle(work_dir, &mut variables)?;
        let errno =
            start.execute(payload, program.as_ref(), vec![program.clone().into()], &variables)?;
        Err(Fault::job(errno))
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
        assert_eq!(obey(output, &mut variables), b"a  b\nlast\n");
        assert_eq!(variables, environment::parse([&b"B=2"[..], b"C= x=y z"]));
    }
}
