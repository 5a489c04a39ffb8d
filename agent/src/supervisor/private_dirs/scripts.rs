//! `InitScript`, `CloneNSScript` and `CloneNSEpilog`: a site's programs that run as root, outside the
//! job's namespace.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use muster_os::Pidfd;
use muster_proto::v1::MountNamespace;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use prost::Message;

use super::job_folder::JobFolder;
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::{environment, hooks};

const DEFAULT_WAIT_S: u32 = 10;

/// A script with all that it needs to run for one job, so that it can be saved.
#[derive(Clone, PartialEq, Message)]
pub struct SiteScript {
    /// The key that names the script.
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    path: String,
    #[prost(uint32, tag = "3")]
    wait_s: u32,
    /// Each is `NAME=VALUE`.
    #[prost(bytes = "vec", repeated, tag = "4")]
    variables: Vec<Vec<u8>>,
}

impl SiteScript {
    pub fn new(
        key: &str,
        path: &Option<String>,
        wait_s: Option<u32>,
        job: &LaunchedJob,
        folder: &JobFolder,
    ) -> Option<Self> {
        let path = path.clone()?;
        let mut variables = hooks::node::variables(job, "", None);
        variables.remove(b"SLURM_SCRIPT_CONTEXT".as_slice());
        // Each component of a heterogeneous job has a namespace of its own.
        variables.insert("SLURM_JOB_ID".into(), job.attempt.job.to_string().into());
        variables.extend(
            job.spec.component.map(|it| ("SLURM_HET_JOB_ID".into(), it.first.to_string().into())),
        );
        let source = folder.source().as_os_str().as_bytes();
        variables.insert("SLURM_JOB_MOUNTPOINT_SRC".into(), source.into());
        let entry = |(name, value): (Vec<u8>, Vec<u8>)| [name, b"=".to_vec(), value].concat();
        Some(Self {
            key: key.into(),
            path,
            wait_s: wait_s.filter(|wait| *wait > 0).unwrap_or(DEFAULT_WAIT_S),
            variables: variables.into_iter().map(entry).collect(),
        })
    }

    /// This blocks. A script that takes too long is killed with its process group.
    pub fn run(&self, namespace: Option<&MountNamespace>) -> Result<(), String> {
        let program = Path::new(&self.path);
        let variables = environment::parse(self.variables.iter().map(Vec::as_slice));
        let mut command = hooks::command(program, &variables);
        command.envs(namespace.map(|namespace| ("SLURM_NS", &namespace.path))).process_group(0);
        let mut run = || {
            let mut child = command.spawn()?;
            let pid = Pid::from_raw(child.id().cast_signed());
            if Pidfd::open(pid)?.wait(Duration::from_secs(self.wait_s.into())) {
                return child.wait().map(Some);
            }
            killpg(pid, Signal::SIGKILL)?;
            io::Result::Ok(None)
        };
        match run().transpose() {
            Some(status) => hooks::check(&self.key, program, status),
            None => Err(format!("{} {} took over {} s", self.key, self.path, self.wait_s)),
        }
    }
}
