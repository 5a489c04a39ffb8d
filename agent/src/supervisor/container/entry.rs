//! Takes a task or a script into its container, in its own process and as the job's owner.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use muster_proto::v1::{ContainerMount, ContainerOptions};
use nix::sys::prctl::set_no_new_privs;
use nix::sys::signal::SigSet;
use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg,
    sendmsg, socketpair,
};
use nix::unistd::geteuid;
use prost::Message;

use super::folders::{JobContainers, unit_name};
use super::namespaces::{self, Namespaces};
use super::runtime::Workplace;
use super::seccomp;
use super::setup::{ContainerSetup, StartedContainer};
use super::tools::{Tools, memory_file};
use crate::supervisor::environment::{self, Variables, matches};
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::start::TaskSetup;

/// An image rarely has the locale of the submitter's host.
const LOCALE: [&str; 3] = ["LANG", "LANGUAGE", "LC_ALL"];
/// What the holder's shell sets for itself.
const OF_SHELL: [&str; 3] = ["OLDPWD", "SHLVL", "_"];
/// Hooks copy these from the first task, and each task has its own.
const OF_TASK: [&str; 2] = ["SLURM_*", "PMI*"];
/// For PyTorch's images: a variable, and the one that it is copied from.
const TORCH_RANKS: [(&str, &str); 2] = [("RANK", "SLURM_PROCID"), ("LOCAL_RANK", "SLURM_LOCALID")];

/// What the first task tells the others.
#[derive(Clone, PartialEq, Message)]
struct Handover {
    #[prost(string, optional, tag = "1")]
    failure: Option<String>,
    #[prost(bytes = "vec", tag = "2")]
    variables: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    work_dir: Vec<u8>,
}

/// What all of a unit's tasks are given. The supervisor drops its own copy once they are forked.
pub struct ContainerEntry {
    options: ContainerOptions,
    folders: JobContainers,
    own_paths: Vec<ContainerMount>,
    /// Only one node of a step shows the progress of a pull.
    pub shows_progress: bool,
    supervisor: UnixStream,
    /// The first task sends one message, with a `Handover` in a file and the namespaces. Each task
    /// only peeks at it, which gives it descriptors of its own.
    sender: Option<OwnedFd>,
    receiver: OwnedFd,
    /// The lock on the container's name, which the first task holds until its `execve`.
    lock: Option<File>,
}

impl ContainerEntry {
    pub(super) fn new(
        options: ContainerOptions,
        folders: JobContainers,
        supervisor: UnixStream,
    ) -> io::Result<Self> {
        let (sender, receiver) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok(Self {
            options,
            folders,
            own_paths: Vec::new(),
            shows_progress: true,
            supervisor,
            sender: Some(sender),
            receiver,
            lock: None,
        })
    }

    /// Makes one of Muster's own files or folders appear in the container, at the same path.
    pub fn mount(&mut self, path: &Path, flags: &[&str]) {
        let path = path.to_string_lossy().into_owned();
        let flags = flags.iter().map(|&flag| flag.into()).collect();
        self.own_paths.push(ContainerMount { source: path.clone(), target: path, flags });
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let sender = self.sender.iter().map(AsRawFd::as_raw_fd);
        sender.chain([self.receiver.as_raw_fd(), self.supervisor.as_raw_fd()]).collect()
    }

    /// Moves the task at `index` into the container and its directory, and adds the container's
    /// variables. `work_dir` is the unit's directory on the node.
    pub fn enter(
        &mut self,
        setup: &TaskSetup,
        index: usize,
        work_dir: &Path,
        variables: &mut Variables,
    ) -> Result<(), StartFault> {
        // From here on the unit counts as running, so that a pull gets all of `KillWait` to stop.
        setup.report_ready().or_fault(StartFault::job, "cannot reach the supervisor")?;
        if let Some(sender) = self.sender.take().filter(|_| index == 0) {
            let started = self.start(setup.job, work_dir, variables);
            self.hand_over(&sender, started)
                .or_fault(StartFault::job, "cannot share the container")?;
        }
        let received = self.receive();
        if !received.as_ref().is_ok_and(|(handover, _)| handover.failure.is_none()) {
            // If a signal is why there is no container, it ends the task now.
            let _ = SigSet::empty().thread_set_mask();
        }
        let (handover, namespaces) = received.or_fault(StartFault::job, "no container was made")?;
        handover.failure.map_or(Ok(()), |failure| Err(StartFault::job(failure)))?;

        let entered = namespaces.enter().and_then(|()| Ok(set_no_new_privs()?));
        entered.or_fault(StartFault::job, "cannot enter the container")?;
        if geteuid().is_root() {
            seccomp::feign_changes_of_ids().or_fault(StartFault::job, "cannot act as root")?;
        }
        let inside = Path::new(OsStr::from_bytes(&handover.work_dir)).join(&self.options.work_dir);
        std::env::set_current_dir(&inside).or_fault(
            StartFault::job,
            format!("cannot enter {} in the container", inside.display()),
        )?;
        let of_container = environment::parse(handover.variables.split(|&byte| byte == 0));
        merge(variables, of_container, &self.options.variables);
        let inside = std::env::current_dir().unwrap_or(inside);
        variables.insert("PWD".into(), inside.as_os_str().as_bytes().into());
        setup.enter_work_dir(&inside, variables)
    }

    fn start(
        &self,
        job: &LaunchedJob,
        work_dir: &Path,
        variables: &Variables,
    ) -> Result<StartedContainer, String> {
        let Self { options, folders, .. } = self;
        folders.of_job().make()?;
        let work = Workplace {
            job,
            options,
            tools: Tools::new(job, variables.clone(), self.shows_progress),
            folder: folders.of_unit(job).make()?,
            unique: format!("pyxis_{}.{}", unit_name(job), folders.tag),
        };
        ContainerSetup::new(work, folders, work_dir)?.start(&self.own_paths, &self.supervisor)
    }

    fn hand_over(
        &mut self,
        sender: &OwnedFd,
        started: Result<StartedContainer, String>,
    ) -> io::Result<()> {
        let (handover, namespaces) = match started {
            Ok(StartedContainer { namespaces, variables, work_dir, lock }) => {
                self.lock = lock;
                (Handover { failure: None, variables, work_dir }, namespaces.0)
            }
            Err(cause) => (Handover { failure: Some(cause), ..Handover::default() }, Vec::new()),
        };
        let mut file = memory_file().map_err(io::Error::other)?;
        file.write_all(&handover.encode_to_vec())?;
        let descriptors =
            Vec::from_iter([&file].into_iter().chain(&namespaces).map(File::as_raw_fd));
        let rights = [ControlMessage::ScmRights(&descriptors)];
        sendmsg::<()>(sender.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::empty(), None)?;
        Ok(())
    }

    fn receive(&self) -> io::Result<(Handover, Namespaces)> {
        let mut byte = [0];
        let mut data = [IoSliceMut::new(&mut byte)];
        let mut room = nix::cmsg_space!([RawFd; namespaces::COUNT + 1]);
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(self.receiver.as_raw_fd(), &mut data, Some(&mut room), flags)?;
        let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
            return Err(io::Error::other("the node's first task has ended"));
        };
        // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
        let mut files = descriptors.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) });
        let file = files.next().ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        Ok((Handover::decode(&*bytes)?, Namespaces(files.collect())))
    }
}

/// The container's variables win over the task's, except those that `kept` names.
fn merge(of_task: &mut Variables, of_container: Variables, kept: &[String]) {
    let is_any = |patterns: &[&str], name: &[u8]| patterns.iter().any(|it| matches(it, name));
    let is_kept = |name: &[u8]| kept.iter().any(|kept| kept.as_bytes() == name);
    of_task.retain(|name, _| is_kept(name) || !is_any(&LOCALE, name));
    for (name, value) in of_container {
        let stays = (is_kept(&name) || is_any(&OF_TASK, &name)) && of_task.contains_key(&name);
        if !stays && !is_any(&OF_SHELL, &name) {
            of_task.insert(name, value);
        }
    }
    if of_task.contains_key(b"PYTORCH_VERSION".as_slice()) {
        for (name, source) in TORCH_RANKS {
            let value = of_task.get(source.as_bytes()).cloned();
            of_task.extend(value.map(|value| (name.into(), value)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_variables_win_except_where_the_job_or_the_task_needs_its_own() {
        let variables = |text: &str| environment::parse(text.split(' ').map(str::as_bytes));
        let mut merged =
            variables("PATH=job A=job B=job LANG=de LC_ALL=de SLURM_PROCID=5 SLURM_LOCALID=1");
        let of_container =
            variables("PATH=image A=image C=image SHLVL=1 SLURM_PROCID=0 PYTORCH_VERSION=2");
        merge(&mut merged, of_container, &["A", "C", "LC_ALL"].map(String::from));
        let expected = "PATH=image A=job B=job C=image LC_ALL=de SLURM_PROCID=5 SLURM_LOCALID=1 \
                        PYTORCH_VERSION=2 RANK=5 LOCAL_RANK=1";
        assert_eq!(merged, variables(expected));
    }
}
