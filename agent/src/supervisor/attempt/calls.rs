//! Answers the calls on a job's socket: from its steps, and for logins, files, displays and usage.

use std::io;
use std::time::Duration;

use muster_os::Pidfd;
use muster_proto::v1::{AdoptReply, Frame, LiveUsage, Open, Target};
use nix::unistd::Pid;
use tonic::Code;

use super::{AttemptPhase, AttemptSupervisor};
use crate::cgroup::Cgroup;
use crate::machine::process::parent;
use crate::supervisor::delivery;
use crate::supervisor::private_dirs::JobPrivateDirs;
use crate::supervisor::protocol::ending::EndReason;
use crate::supervisor::protocol::socket::{
    JobSurroundings, LoginAdoption, SupervisorConnection, SupervisorReply, SupervisorRequest,
};

impl AttemptSupervisor<'_> {
    pub(super) fn answer_calls(&mut self) {
        for (ask, mut connection) in self.listener.calls() {
            let answer = match ask {
                SupervisorRequest::Deliver(part) if self.may_serve(&part.target) => {
                    self.logins =
                        self.logins.take().or_else(|| Cgroup::for_logins(&self.tree).ok()?);
                    delivery::start(self.job, self.logins.as_ref(), &part, connection);
                    continue;
                }
                SupervisorRequest::Join(()) if self.is_open() => {
                    self.welcome(&mut connection);
                    self.steps.push(connection);
                    continue;
                }
                SupervisorRequest::Frame(Frame {
                    open: Some(Open { target, client, x11: Some(request), .. }),
                    ..
                }) if self.may_serve(&target) => {
                    self.displays.attach(client, request, connection);
                    continue;
                }
                ask => self.answer(ask),
            };
            let is_waiting = matches!(answer, SupervisorReply::Wait(()));
            connection.answer(answer);
            self.steps.extend(is_waiting.then_some(connection));
        }
    }

    fn surroundings(&self) -> JobSurroundings {
        JobSurroundings {
            namespace: self.private_dirs.as_ref().and_then(JobPrivateDirs::namespace).cloned(),
            displays: self.displays.describe().cloned().collect(),
        }
    }

    /// Lets a step begin.
    pub(super) fn welcome(&self, step: &mut SupervisorConnection) {
        let surroundings = self.surroundings();
        if surroundings != JobSurroundings::default() {
            step.answer(SupervisorReply::Surroundings(surroundings));
        }
        step.answer(SupervisorReply::Joined(self.tree.clone()));
    }

    fn is_open(&self) -> bool {
        self.phase == AttemptPhase::Running && self.monitor.ending().is_none()
    }

    /// Whether a file may be delivered, or a display opened, for this caller now.
    fn may_serve(&self, target: &Option<Target>) -> bool {
        self.is_open() && !self.monitor.is_frozen() && self.admits(target)
    }

    fn admits(&self, target: &Option<Target>) -> bool {
        target.as_ref().is_some_and(|target| self.job.admits(target.uid))
    }

    /// Says why `may_serve` does not hold.
    fn refusal(&self, target: &Option<Target>) -> SupervisorReply {
        if !self.admits(target) {
            SupervisorReply::access_denied()
        } else if self.phase == AttemptPhase::Over || self.monitor.ending().is_some() {
            SupervisorReply::refused(Code::FailedPrecondition, "the job has ended there")
        } else {
            SupervisorReply::refused(Code::Unavailable, "the job is in its Prolog, or is suspended")
        }
    }

    fn answer(&mut self, ask: SupervisorRequest) -> SupervisorReply {
        let is_running = self.phase == AttemptPhase::Running;
        let has_script = is_running && !self.monitor.processes.tasks.is_empty();
        match ask {
            SupervisorRequest::Join(())
                if self.phase == AttemptPhase::Prolog && self.monitor.ending().is_none() =>
            {
                SupervisorReply::Wait(())
            }
            SupervisorRequest::Join(()) => SupervisorReply::End(EndReason::Finished.into()),
            SupervisorRequest::Adopt(_) if self.monitor.is_frozen() => {
                SupervisorReply::Adopted(AdoptReply::default())
            }
            SupervisorRequest::Adopt(asked)
                if self.is_open() && asked.request.uid == self.job.owner.uid =>
            {
                match asked.request.pid.map_or(Ok(false), |pid| self.adopt(pid, &asked)) {
                    Ok(moved) => {
                        let JobSurroundings { namespace, displays } = self.surroundings();
                        let display = displays.into_iter().find(|display| display.is_for_job);
                        let job = Some(self.job.attempt.job.0);
                        SupervisorReply::Adopted(AdoptReply { job, moved, namespace, display })
                    }
                    Err(error) => {
                        SupervisorReply::refused(Code::Aborted, format!("cannot adopt it: {error}"))
                    }
                }
            }
            SupervisorRequest::Adopt(_) => SupervisorReply::Adopted(AdoptReply::default()),
            SupervisorRequest::Measure(uid) if !self.job.admits(uid) => {
                SupervisorReply::access_denied()
            }
            SupervisorRequest::Measure(_) if has_script => {
                SupervisorReply::Usage(self.monitor.processes.live_usage())
            }
            SupervisorRequest::Measure(_) if self.phase == AttemptPhase::Over => {
                SupervisorReply::refused(Code::FailedPrecondition, "the job has ended there")
            }
            SupervisorRequest::Measure(_) => {
                let so_far = self.monitor.processes.live_gpu_usage();
                SupervisorReply::Usage(LiveUsage { in_prolog: !is_running, ..so_far })
            }
            SupervisorRequest::Deliver(part) => self.refusal(&part.target),
            SupervisorRequest::Frame(Frame { open: Some(open), .. }) if open.x11.is_some() => {
                self.refusal(&open.target)
            }
            SupervisorRequest::Proceed(()) => {
                self.awaits_prologs = false;
                SupervisorReply::Over(())
            }
            SupervisorRequest::Frame(_) => {
                SupervisorReply::refused(Code::InvalidArgument, "only a step can be attached to")
            }
        }
    }

    /// Moves a process into the job's cgroup for logins. Cgroups take only pids, so a pidfd
    /// confirms that the pid was not reused during the move.
    fn adopt(&mut self, pid: u32, asked: &LoginAdoption) -> io::Result<bool> {
        let pid = i32::try_from(pid).ok().filter(|&pid| pid > 1).map(Pid::from_raw);
        let pid = pid.ok_or(io::ErrorKind::InvalidInput)?;
        let pidfd = Pidfd::open(pid)?;
        if self.logins.is_none() {
            self.logins = Cgroup::for_logins(&self.tree)?;
        }
        let Some(logins) = &self.logins else { return Ok(false) };
        let mut lineage = std::iter::successors(Some(asked.caller), |&pid| parent(pid));
        if !lineage.any(|ancestor| ancestor == pid.as_raw()) {
            return Err(io::Error::other("it is neither the caller nor an ancestor of the caller"));
        }
        let is_alive = || match pidfd.wait(Duration::ZERO) {
            true => Err(io::Error::other("it has ended")),
            false => Ok(true),
        };
        is_alive()?;
        logins.admit(pid.as_raw())?;
        is_alive()
    }
}
