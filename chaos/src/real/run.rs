//! `muster-chaos run`: users and faults at once, then calm, then the verdict.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use fastrand::Rng;

use super::evidence::Evidence;
use super::faults::{ON_AGENTS, ON_CONTROLLERS, Record, Saboteur, Shared};
use super::moments::{self, Saved};
use super::users::{self, Submission, Told, UIDS, User};
use super::{Binary, Lab, POLL, Sandbox, Storage, minutes, tool, until, verdict};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);
const FINDINGS_SHOWN: usize = 20;

#[derive(Args)]
pub struct Run {
    /// How long the faults go on
    #[arg(long = "minutes", value_name = "N", default_value = "20", value_parser = minutes)]
    pub span: Duration,
    /// Fixes the choice of jobs and faults, but not how they interleave [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub binary: Binary,
}

/// Tells users and faults when to stop: at the end, or when one of them has failed.
pub struct Clock {
    began: Instant,
    span: Duration,
    failed: AtomicBool,
}

impl Clock {
    pub fn is_running(&self) -> bool {
        self.began.elapsed() < self.span && !self.failed.load(Ordering::Relaxed)
    }

    fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if !self.failed.swap(true, Ordering::Relaxed) {
                eprintln!("stopping at {}: {error:#}", jiff::Timestamp::now());
            }
        })
    }
}

impl Run {
    pub fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        eprintln!("seed {seed}");
        let lab = Lab::up(sandbox, "run", &self.binary.path()?, Storage::Separate)?;
        let shared = Shared::default();
        let used = self.use_and_harm(&lab, &shared, Rng::with_seed(seed));
        let record = shared.record.into_inner()?;
        std::fs::write(lab.site.root().join("faults"), record.timeline.concat())?;
        let judged = used.and_then(|(submissions, saved)| judge(&lab, submissions, &saved, record));
        if judged.is_err() {
            lab.disks.values().for_each(|disk| drop(disk.preserve()));
        }
        judged.with_context(|| format!("seed {seed}"))
    }

    fn use_and_harm(
        &self,
        lab: &Lab,
        shared: &Shared,
        mut rng: Rng,
    ) -> Result<(Vec<Submission>, Vec<Saved>)> {
        users::prepare(lab)?;
        let clock = &Clock { began: Instant::now(), span: self.span, failed: false.into() };
        let jobs = &AtomicU64::new(0);
        scope(|scope| {
            let saboteurs = [ON_CONTROLLERS, ON_AGENTS].map(|faults| {
                let saboteur = Saboteur::new(lab, shared, rng.fork());
                scope.spawn(move || clock.watch(saboteur.work(faults, clock)))
            });
            let users = Vec::from_iter(UIDS.map(|uid| {
                let user = User { lab, uid, rng: rng.fork() };
                scope.spawn(move || clock.watch(user.work(clock, jobs)))
            }));
            let auditor = scope.spawn(|| clock.watch(moments::save(lab, clock, self.span)));
            show_progress(clock, jobs, &shared.record);
            saboteurs.into_iter().try_for_each(|it| it.join().expect("it has said why"))?;
            let lists = users.into_iter().map(|it| it.join().expect("it has said why"));
            Ok((
                lists.collect::<Result<Vec<_>>>()?.concat(),
                auditor.join().expect("it has said why")?,
            ))
        })
    }
}

fn show_progress(clock: &Clock, jobs: &AtomicU64, record: &Mutex<Record>) {
    let mut next = PROGRESS_INTERVAL;
    while clock.is_running() {
        sleep(POLL);
        if clock.began.elapsed() >= next {
            let faults: u64 = record.lock().unwrap().counts.values().sum();
            let (jobs, seconds) = (jobs.load(Ordering::Relaxed), next.as_secs());
            eprintln!("{seconds:>5} of {} s: {jobs} jobs, {faults} faults", clock.span.as_secs());
            next += PROGRESS_INTERVAL;
        }
    }
}

fn judge(lab: &Lab, submissions: Vec<Submission>, saved: &[Saved], record: Record) -> Result<()> {
    lab.whole()?;
    until_silent(lab, "every job to end", "squeue -h -o %i,%T,%R")?;
    until_silent(lab, "every node to be back in service", "sinfo -hR")?;
    until("every spool to be empty", || Ok(Evidence::spools_are_empty(lab)?.then_some(())))?;
    Lab::daemons().try_for_each(|daemon| lab.process(daemon).map(drop))?;
    moments::compare(lab, saved)?;
    let evidence = Evidence::gather(lab, submissions, record.absences)?;
    summarise(&evidence, &record.counts);
    let findings = verdict::findings(&evidence);
    ensure!(
        findings.is_empty(),
        "{} findings:\n{}",
        findings.len(),
        findings[..findings.len().min(FINDINGS_SHOWN)].join("\n")
    );
    println!("nothing was lost, doubled or stuck");
    Ok(())
}

fn until_silent(lab: &Lab, what: &str, line: &str) -> Result<()> {
    let mut said = String::new();
    let waited = until(what, || {
        said = tool(&mut lab.command(0, line))?;
        Ok(said.is_empty().then_some(()))
    });
    waited.with_context(|| said.lines().take(FINDINGS_SHOWN).collect::<Vec<_>>().join("\n"))
}

fn summarise(evidence: &Evidence, faults: &BTreeMap<&str, u64>) {
    println!("{:>7} faults", faults.values().sum::<u64>());
    for (name, _) in ON_CONTROLLERS.iter().chain(ON_AGENTS) {
        println!("{:>11} {name}", faults.get(name).unwrap_or(&0));
    }
    let mut states = BTreeMap::<_, u64>::new();
    for attempt in evidence.accounts.values().filter_map(|job| job.attempts.last()) {
        *states.entry(&attempt.state).or_default() += 1;
    }
    println!("{:>7} jobs", evidence.accounts.len());
    states.iter().for_each(|(state, count)| println!("{count:>11} {state}"));
    let requeues: usize = evidence.accounts.values().map(|job| job.attempts.len() - 1).sum();
    let gave_up = evidence.submissions.iter().filter(|it| !matches!(it.told, Told::Id(_))).count();
    println!("{requeues:>7} requeues\n{gave_up:>7} submissions with MUSTER_TIMEOUT=0 gave up");
}
