//! Runs the programs that the log says are due, and tells the leader how each ended.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use muster_core::state::State;
use muster_proto::v1::job_programs::Completion;
use muster_proto::v1::{JobPrograms, ProgramDue, ProgramEnded, ProgramKind};
use muster_raft::Runtime;
use muster_slurm::limits::PROGRAMS_WAITING;
use muster_slurm::units::Attempt;
use tokio::select;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{job_record, job_variables, power_call};
use crate::controller::Controller;
use crate::leader::handle::LeaderRequest;
use crate::platform::{Platform, ProgramCall};
use crate::replica::{HistoryIndex, ReplicaView};

/// Each kind, and how many of its programs run at once. As in Slurm, completions are taken in order.
const QUEUES: [(ProgramKind, usize); 7] = [
    (ProgramKind::Resume, 256),
    (ProgramKind::Suspend, 256),
    (ProgramKind::ResumeFail, 256),
    (ProgramKind::Reboot, 256),
    (ProgramKind::Prolog, 256),
    (ProgramKind::Epilog, 64),
    (ProgramKind::Completion, 1),
];
/// The most records that are added to the file of `JobCompLoc` at once.
const RECORDS_AT_ONCE: usize = 1024;
/// A completion that hangs would hold up all later ones.
const COMPLETION_TIME_LIMIT: Duration = Duration::from_secs(60);
/// The pause before a failed read of the history, or a failed write of records, is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// How often a controller that sees programs waiting checks whether it has become the leader.
const LEAD_CHECK: Duration = Duration::from_millis(200);

/// The programs to run for what is due, one after the other. There are none if it is no longer needed.
#[derive(Default)]
struct DueCalls {
    calls: Vec<ProgramCall>,
    time_limit: Option<Duration>,
    /// Whether a failure would lose something, so that the calls must be tried until they succeed.
    must_succeed: bool,
}

impl<P: Platform> Controller<P> {
    pub(crate) async fn run_due_programs(&self) -> ! {
        loop {
            self.replica.when(|state| (state.programs().waiting() > 0).then_some(())).await;
            if let Ok(handle) = self.leader() {
                let queues =
                    QUEUES.map(|(kind, width)| self.run_queue(kind, width, &handle.requests));
                select! {
                    biased;
                    () = handle.requests.closed() => {}
                    _ = join_all(queues) => {}
                    never = self.warn_of_backlog() => never,
                }
            }
            sleep(LEAD_CHECK).await;
        }
    }

    /// Warns when the backlog reaches its limit, and again only after it has fallen to half of that.
    async fn warn_of_backlog(&self) -> ! {
        let waiting = |state: &State| state.programs().waiting();
        loop {
            self.replica.when(|state| (waiting(state) >= PROGRAMS_WAITING).then_some(())).await;
            warn!("{PROGRAMS_WAITING} programs are waiting, so jobs that end now get none");
            self.replica.when(|state| (waiting(state) <= PROGRAMS_WAITING / 2).then_some(())).await;
        }
    }

    async fn run_queue(
        &self,
        kind: ProgramKind,
        width: usize,
        leader: &mpsc::Sender<LeaderRequest>,
    ) {
        let batches = stream::unfold(0, |after| async move {
            let batch = self.replica.when(|state| next_batch(state, kind, after)).await;
            batch.last().map(|last| last.serial).map(|last| (batch, last))
        });
        let run = |batch: Vec<ProgramDue>| async move {
            let failure =
                self.run_batch(&batch).await.err().map(|it| it.to_string()).unwrap_or_default();
            let ended = |due: ProgramDue| ProgramEnded {
                kind: due.kind,
                serial: due.serial,
                failure: failure.clone(),
            };
            let _ = leader.send(LeaderRequest::Ran(batch.into_iter().map(ended).collect())).await;
        };
        batches.for_each_concurrent(width, run).await;
    }

    async fn run_batch(&self, batch: &[ProgramDue]) -> io::Result<()> {
        loop {
            let ReplicaView { state, history, .. } = self.replica.view();
            let batch = batch.to_vec();
            match P::Runtime::blocking(move || calls_for(&state, &history, &batch)).await.flatten()
            {
                Ok(due) => match self.run_calls(due.calls, due.time_limit).await {
                    Err(_) if due.must_succeed => {}
                    result => return result,
                },
                Err(error) => warn!("cannot read the job that a program is due for: {error}"),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn run_calls(&self, calls: Vec<ProgramCall>, limit: Option<Duration>) -> io::Result<()> {
        for call in calls {
            let program = call.program.clone();
            let run = self.run_program(ProgramCall { is_administrative: true, ..call });
            let result = match limit {
                Some(limit) => {
                    timeout(limit, run).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
                }
                None => run.await,
            };
            if let Err(cause) = result {
                warn!("{program} failed: {cause}");
                return Err(io::Error::other(format!("{program}: {cause}")));
            }
        }
        Ok(())
    }
}

/// The next of what is due. Only records for a file are taken several at a time.
fn next_batch(state: &State, kind: ProgramKind, after: u64) -> Option<Vec<ProgramDue>> {
    let completion = state.config().job_programs.as_ref().map(|programs| programs.completion());
    let is_for_file = kind == ProgramKind::Completion && completion == Some(Completion::File);
    let batch =
        state.programs().after(kind, after).take(if is_for_file { RECORDS_AT_ONCE } else { 1 });
    Some(Vec::from_iter(batch.cloned())).filter(|batch| !batch.is_empty())
}

/// This blocks.
fn calls_for(state: &State, history: &HistoryIndex, batch: &[ProgramDue]) -> io::Result<DueCalls> {
    let attempts = batch.iter().filter_map(|due| due.attempt).map(Attempt::from);
    let jobs = attempts.map(|attempt| history.live_or_ended(state, attempt));
    let jobs = Vec::from_iter(jobs.collect::<io::Result<Vec<_>>>()?.into_iter().flatten());
    let none = JobPrograms::default();
    let programs = state.config().job_programs.as_ref().unwrap_or(&none);
    let call = |program: &String, variables| ProgramCall {
        program: program.clone(),
        variables,
        ..<_>::default()
    };
    let hooks = |programs: &[String], context| {
        let each = |job: &_| {
            let variables = job_variables::for_hook(state, job, context);
            Vec::from_iter(programs.iter().map(|program| call(program, variables.clone())))
        };
        let seconds =
            state.config().hooks.as_ref().map(|hooks| hooks.timeout_s).filter(|it| *it > 0);
        DueCalls {
            calls: jobs.iter().flat_map(|job| each(job)).collect(),
            time_limit: seconds.map(|seconds| Duration::from_secs(seconds.into())),
            must_succeed: false,
        }
    };
    let time_limit = Some(COMPLETION_TIME_LIMIT);
    Ok(match (batch[0].kind(), programs.completion()) {
        (ProgramKind::Prolog, _) if jobs.iter().any(|job| state.is_configuring(job.attempt)) => {
            hooks(&programs.prologs, "prolog_slurmctld")
        }
        (ProgramKind::Epilog, _) => hooks(&programs.epilogs, "epilog_slurmctld"),
        (ProgramKind::Completion, Completion::Script) => {
            let each = jobs
                .iter()
                .map(|job| call(&programs.completion_path, job_record::variables(state, job)));
            DueCalls { calls: each.collect(), time_limit, must_succeed: false }
        }
        // A program appends, so that the file is written with `SlurmUser`'s rights, and so that a file
        // server that hangs holds no thread.
        (ProgramKind::Completion, Completion::File) => {
            let append = ProgramCall {
                program: "tee".into(),
                arguments: vec!["--append".into(), programs.completion_path.clone()],
                input: job_record::lines(state, &jobs).into(),
                ..ProgramCall::default()
            };
            DueCalls { calls: vec![append], time_limit, must_succeed: true }
        }
        _ => DueCalls {
            calls: Vec::from_iter(power_call::of(state, &batch[0])),
            ..DueCalls::default()
        },
    })
}
