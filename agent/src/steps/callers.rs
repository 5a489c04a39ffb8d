//! Decides whether another host may reach a job on this node in a user's name.
//!
//! Only the leader knows whom a host speaks for, so it is asked once for each job, host and user. Its
//! grants are kept in the spool. A client that had reached a job can therefore come back while no
//! controller answers, even to a new agent.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::future::pending;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_proto::tls::{Identity, Role};
use muster_proto::v1::step_caller_verdict::Access;
use muster_proto::v1::{StepCaller, Target};
use muster_slurm::units::JobId;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};
use tracing::warn;

use super::LocalSupervisors;
use crate::link::controllers::ControllerConnection;
use crate::link::{CallPace, ControllerLink};

/// How long a grant serves new calls before the leader is asked again. An open stream that rests on
/// another job is checked as often.
const GRANTED_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobCaller {
    job: JobId,
    uid: u32,
    host: String,
}

#[derive(Clone, Copy)]
struct CallerGrant {
    access: Access,
    /// `None` for a grant that an earlier agent was given.
    given: Option<Instant>,
}

impl CallerGrant {
    fn is_fresh(&self) -> bool {
        self.given.is_some_and(|given| given.elapsed() < GRANTED_FOR)
    }
}

pub struct StepCallers {
    pub(super) local: LocalSupervisors,
    link: Arc<ControllerLink>,
    grants: Mutex<BTreeMap<JobCaller, CallerGrant>>,
    /// A line `JOB UID HOST` for each grant. The lock is held while the file is written.
    file: Mutex<PathBuf>,
}

impl StepCallers {
    pub fn new(local: LocalSupervisors, link: Arc<ControllerLink>) -> Arc<Self> {
        let file = local.stages.spool().join("callers");
        let read = |line: &str| {
            let [job, uid, host] = Vec::from_iter(line.split(' '))[..] else { return None };
            let job = JobId(job.parse().ok()?);
            let caller = JobCaller { job, uid: uid.parse().ok()?, host: host.into() };
            Some((caller, CallerGrant { access: Access::ForNow, given: None }))
        };
        let kept = fs::read_to_string(&file).unwrap_or_default();
        let grants = Mutex::new(kept.lines().filter_map(read).collect());
        Arc::new(Self { local, link, grants, file: file.into() })
    }

    /// Refuses unless `peer` may speak for the target's user to that job. The future that is returned
    /// completes if it no longer may.
    pub(super) async fn admit(
        self: &Arc<Self>,
        peer: Identity,
        target: &Target,
    ) -> Result<BoxFuture<'static, ()>, Status> {
        if peer.role == Role::Console {
            return Ok(pending().boxed());
        }
        let job = self.local.find(target).await?.attempt.job;
        let caller = JobCaller { job, uid: target.uid, host: peer.host };
        let mut access = self.access(&caller).await?;
        if access == Access::Denied {
            let JobCaller { uid, host, .. } = caller;
            let cause =
                format!("{host} is a compute node, and may not reach job {job} as uid {uid}");
            return Err(Status::permission_denied(cause));
        }
        let callers = self.clone();
        let withdrawn = async move {
            while access == Access::ForNow {
                sleep(GRANTED_FOR).await;
                access = callers.access(&caller).await.unwrap_or(access);
            }
            if access == Access::Lasting {
                pending().await
            }
        };
        Ok(withdrawn.boxed())
    }

    async fn access(self: &Arc<Self>, caller: &JobCaller) -> Result<Access, Status> {
        let earlier = self.grants().get(caller).copied();
        if let Some(grant) = earlier.filter(CallerGrant::is_fresh) {
            return Ok(grant.access);
        }
        let access = match self.ask_leader(caller).await {
            Ok(access) => access,
            Err(failure) => {
                let node = &self.local.node;
                let cause = format!("{node} cannot ask the leader: {}", failure.message());
                return earlier.map(|grant| grant.access).ok_or_else(|| Status::unavailable(cause));
            }
        };
        let grant = CallerGrant { access, given: Some(Instant::now()) };
        let has_changed = match access {
            Access::Denied => self.grants().remove(caller).is_some(),
            _ => self.grants().insert(caller.clone(), grant).is_none(),
        };
        if has_changed {
            let callers = self.clone();
            tokio::task::spawn_blocking(move || {
                if let Err(error) = callers.save() {
                    warn!("cannot keep the steps' callers in the spool: {error}");
                }
            });
        }
        Ok(access)
    }

    async fn ask_leader(&self, JobCaller { job, uid, host }: &JobCaller) -> Result<Access, Status> {
        let request = &StepCaller { host: host.clone(), uid: *uid, job: job.0 };
        let ask = |leader: Arc<ControllerConnection>| async move {
            match leader.trust.clone().check_step_caller(request.clone()).await {
                Ok(verdict) => Ok(verdict.get_ref().access()),
                // A leader of release 0.1 lacks this call, and limits no node.
                Err(status)
                    if matches!(status.code(), Code::PermissionDenied | Code::Unimplemented) =>
                {
                    Ok(Access::Lasting)
                }
                Err(status) => Err(status),
            }
        };
        Ok(self.link.call_on(CallPace::Prompt, ask).await?.1)
    }

    /// Forgets the grants of jobs that have left the node, and writes the others. This blocks.
    fn save(&self) -> io::Result<()> {
        let path = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = self.local.stages.jobs();
        let text = {
            let mut grants = self.grants();
            grants.retain(|caller, _| jobs.iter().any(|unit| unit.attempt.job == caller.job));
            let line = |JobCaller { job, uid, host }: &JobCaller| format!("{job} {uid} {host}\n");
            String::from_iter(grants.keys().map(line))
        };
        // A reboot ends the jobs, so the file needs no sync.
        let draft = path.with_extension("new");
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(&draft)?.write_all(text.as_bytes())?;
        fs::rename(draft, &*path)
    }

    fn grants(&self) -> MutexGuard<'_, BTreeMap<JobCaller, CallerGrant>> {
        self.grants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
