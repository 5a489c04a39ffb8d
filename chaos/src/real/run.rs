//! `muster-chaos run`: runs users and faults at once, lets the cluster settle, and checks the result.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use fastrand::Rng;

use super::evidence::RunEvidence;
use super::faults::{FaultInjector, FaultRecord, ON_AGENTS, ON_CONTROLLERS, SharedFaultState};
use super::moments::{self, SavedOutput};
use super::timer::RunTimer;
use super::users::{self, ChaosUser, SbatchAnswer, UIDS, UserSubmission};
use super::{
    BinaryUnderTest, ControllerStorage, LabCluster, POLL, Sandbox, findings, minutes, tool, until,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);
const FINDINGS_SHOWN: usize = 20;

#[derive(Args)]
pub struct ChaosRunArgs {
    /// How long the faults go on
    #[arg(long = "minutes", value_name = "N", default_value = "20", value_parser = minutes)]
    pub span: Duration,
    /// Fixes the choice of jobs and faults, but not how they interleave [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub binary: BinaryUnderTest,
}

impl ChaosRunArgs {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        eprintln!("seed {seed}");
        let lab =
            LabCluster::up(sandbox, "run", &self.binary.path()?, ControllerStorage::Separate)?;
        let shared = SharedFaultState::default();
        let used = self.run_users_and_faults(&lab, &shared, Rng::with_seed(seed));
        let record = shared.record.into_inner()?;
        std::fs::write(lab.local.root().join("faults"), record.timeline.concat())?;
        let judged =
            used.and_then(|(submissions, saved)| check_run(&lab, submissions, &saved, record));
        if judged.is_err() {
            lab.disks.values().for_each(|disk| drop(disk.preserve()));
        }
        judged.with_context(|| format!("seed {seed}"))
    }

    fn run_users_and_faults(
        &self,
        lab: &LabCluster,
        shared: &SharedFaultState,
        mut rng: Rng,
    ) -> Result<(Vec<UserSubmission>, Vec<SavedOutput>)> {
        users::prepare(lab)?;
        let timer = &RunTimer::start(self.span);
        let jobs = &AtomicU64::new(0);
        scope(|scope| {
            let injectors = [ON_CONTROLLERS, ON_AGENTS].map(|faults| {
                let injector = FaultInjector::new(lab, shared, rng.fork());
                scope.spawn(move || timer.watch(injector.work(faults, timer)))
            });
            let users = Vec::from_iter(UIDS.map(|uid| {
                let user = ChaosUser { lab, uid, rng: rng.fork() };
                scope.spawn(move || timer.watch(user.work(timer, jobs)))
            }));
            let auditor = scope.spawn(|| timer.watch(moments::save(lab, timer, self.span)));
            show_progress(timer, jobs, &shared.record);
            injectors.into_iter().try_for_each(|it| it.join().expect("it has said why"))?;
            let lists = users.into_iter().map(|it| it.join().expect("it has said why"));
            Ok((
                lists.collect::<Result<Vec<_>>>()?.concat(),
                auditor.join().expect("it has said why")?,
            ))
        })
    }
}

fn show_progress(timer: &RunTimer, jobs: &AtomicU64, record: &Mutex<FaultRecord>) {
    let mut next = PROGRESS_INTERVAL;
    while timer.is_running() {
        sleep(POLL);
        if timer.began.elapsed() >= next {
            let faults: u64 = record.lock().unwrap().counts.values().sum();
            let jobs = jobs.load(Ordering::Relaxed);
            let seconds = next.as_secs();
            eprintln!("{seconds:>5} of {} s: {jobs} jobs, {faults} faults", timer.span.as_secs());
            next += PROGRESS_INTERVAL;
        }
    }
}

fn check_run(
    lab: &LabCluster,
    submissions: Vec<UserSubmission>,
    saved: &[SavedOutput],
    record: FaultRecord,
) -> Result<()> {
    lab.whole()?;
    until_silent(lab, "every job to end", "squeue -h -o %i,%T,%R")?;
    until_silent(lab, "every node to be back in service", "sinfo -hR")?;
    until("every spool to be empty", || Ok(RunEvidence::spools_are_empty(lab)?.then_some(())))?;
    LabCluster::daemons().try_for_each(|daemon| lab.process(daemon).map(drop))?;
    moments::compare(lab, saved)?;
    let evidence = RunEvidence::gather(lab, submissions, record.absences)?;
    summarise(&evidence, &record.counts);
    let findings = findings::findings(&evidence);
    ensure!(
        findings.is_empty(),
        "{} findings:\n{}",
        findings.len(),
        findings[..findings.len().min(FINDINGS_SHOWN)].join("\n")
    );
    println!("nothing was lost, doubled or stuck");
    Ok(())
}

fn until_silent(lab: &LabCluster, what: &str, line: &str) -> Result<()> {
    let mut said = String::new();
    let waited = until(what, || {
        said = tool(&mut lab.command(0, line))?;
        Ok(said.is_empty().then_some(()))
    });
    waited.with_context(|| said.lines().take(FINDINGS_SHOWN).collect::<Vec<_>>().join("\n"))
}

fn summarise(evidence: &RunEvidence, faults: &BTreeMap<&str, u64>) {
    println!("{:>7} faults", faults.values().sum::<u64>());
    for (name, _) in ON_CONTROLLERS.iter().chain(ON_AGENTS) {
        println!("{:>11} {name}", faults.get(name).unwrap_or(&0));
    }
    let mut states = BTreeMap::<_, u64>::new();
    for attempt in evidence.sacct_jobs.values().filter_map(|job| job.attempts.last()) {
        *states.entry(&attempt.state).or_default() += 1;
    }
    println!("{:>7} jobs", evidence.sacct_jobs.len());
    states.iter().for_each(|(state, count)| println!("{count:>11} {state}"));
    let requeues: usize = evidence.sacct_jobs.values().map(|job| job.attempts.len() - 1).sum();
    let gave_up =
        evidence.submissions.iter().filter(|it| !matches!(it.told, SbatchAnswer::Id(_))).count();
    println!("{requeues:>7} requeues\n{gave_up:>7} submissions with MUSTER_TIMEOUT=0 gave up");
}
