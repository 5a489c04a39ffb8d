//! The users of a chaos run. Each types real commands, and remembers what they were told.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

use super::lab::PATIENCE;
use super::timer::RunTimer;
use super::{LabCluster, NODES, tool};

pub const UIDS: std::ops::Range<u32> = 60_001..60_009;
/// The mean time between one user's jobs. A user who was delayed submits faster to catch up.
const PACE: Duration = Duration::from_millis(500);
pub const MARKS: &str = "marks";
/// The job script, which takes a number of seconds and an exit code. Each mark is one append to a shared
/// file.
const SCRIPT: &str = r#"#!/bin/sh
me="$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0} $SLURM_JOB_NAME $SLURMD_NODENAME"
echo "began $me" >>marks
[ "$1" = 0 ] || sleep "$1"
echo "ended $me" >>marks
exit "$2"
"#;

/// What `sbatch` said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SbatchAnswer {
    Id(u64),
    MayBeTaken,
    NotTaken,
}

#[derive(Clone, Debug)]
pub struct UserSubmission {
    /// The job's name, which is unique in the run.
    pub name: String,
    pub uid: u32,
    pub exit_code: u8,
    pub may_requeue: bool,
    pub told: SbatchAnswer,
    pub cancelled: bool,
    /// Whether the job was submitted on hold and never released.
    pub never_free: bool,
}

pub fn prepare(lab: &LabCluster) -> Result<()> {
    fs::write(lab.work().join("job"), SCRIPT)?;
    fs::set_permissions(lab.work().join("job"), Permissions::from_mode(0o644))?;
    fs::write(lab.work().join(MARKS), "")?;
    Ok(fs::set_permissions(lab.work().join(MARKS), Permissions::from_mode(0o666))?)
}

pub struct ChaosUser<'a> {
    pub lab: &'a LabCluster,
    pub uid: u32,
    pub rng: Rng,
}

impl ChaosUser<'_> {
    /// Fails at the first answer that cannot be true, or when a patient command gives up.
    pub fn work(mut self, timer: &RunTimer, count: &AtomicU64) -> Result<Vec<UserSubmission>> {
        let mut submissions = Vec::new();
        let mut next = Instant::now();
        while timer.is_running() {
            submissions.push(self.use_once(format!("u{}-{}", self.uid, submissions.len()))?);
            count.fetch_add(1, Ordering::Relaxed);
            next += PACE.mul_f64(2.0 * self.rng.f64());
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        Ok(submissions)
    }

    /// Submits one job, and perhaps does more with it.
    fn use_once(&mut self, name: String) -> Result<UserSubmission> {
        let choice = self.rng.u8(..100);
        let rng = &mut self.rng;
        let mut job = UserSubmission {
            name,
            uid: self.uid,
            exit_code: if rng.bool() { 0 } else { rng.u8(1..) },
            may_requeue: rng.u8(..5) > 0,
            told: SbatchAnswer::NotTaken,
            cancelled: (0..10).contains(&choice),
            never_free: (0..3).contains(&choice),
        };
        let (options, patience) = match choice {
            0..3 | 10..14 => ("--hold ", PATIENCE),
            14..18 => ("--begin=now+2 ", PATIENCE),
            30..40 => ("", Duration::ZERO),
            _ => ("", PATIENCE),
        };
        job.told = self.submit(&job, options, patience)?;
        let SbatchAnswer::Id(id) = job.told else { return Ok(job) };
        match choice {
            0..10 => self.cancel(id)?,
            10..14 => self.release(id)?,
            14..18 => self.hold_for_a_moment(id)?,
            18..23 => self.expect(&format!("squeue -h -t all -o %j -j {id}"), &job.name)?,
            23..28 => self.expect(&format!("sacct -nPX -o jobname -j {id}"), &job.name)?,
            28..30 => self.expect("sinfo -h -o %R", "main")?,
            _ => {}
        }
        Ok(job)
    }

    fn submit(
        &mut self,
        job: &UserSubmission,
        options: &str,
        patience: Duration,
    ) -> Result<SbatchAnswer> {
        let UserSubmission { name, exit_code, .. } = job;
        let seconds = match self.rng.u8(..100) {
            0..2 => "6",
            2..15 => "1.5",
            15..45 => "0.2",
            _ => "0",
        };
        let size = ["-c1", "-c1", "-c2", "-c4", "--mem=1G", "-N2"][self.rng.usize(..6)];
        // Without `-w`, the scheduler would fill one node, and faults on the others would hit no job.
        let place = self.rng.choice(NODES).filter(|_| self.rng.bool());
        let place = place.map(|node| format!("-w {node} ")).unwrap_or_default();
        let requeue = if job.may_requeue { "--requeue" } else { "--no-requeue" };
        let line = format!(
            "sbatch --parsable -o /dev/null -J {name} {size} {requeue} {place}{options}job {seconds} {exit_code}"
        );
        let said =
            |error: &anyhow::Error, words| patience.is_zero() && format!("{error}").contains(words);
        match self.run_within(&line, patience) {
            Ok(id) => Ok(SbatchAnswer::Id(id.parse()?)),
            Err(error) if said(&error, "may have been taken") => Ok(SbatchAnswer::MayBeTaken),
            Err(error) if said(&error, "was not taken") => Ok(SbatchAnswer::NotTaken),
            Err(error) => Err(error),
        }
    }

    fn cancel(&self, id: u64) -> Result<()> {
        self.run(&format!("scancel {id}"))?;
        let state = self.run(&format!("squeue -h -t all -o %T -j {id}"))?;
        ensure!(!["PENDING", "RUNNING", ""].contains(&&*state), "cancelled job {id} is {state:?}");
        Ok(())
    }

    /// Holds and releases a job. During an outage the job may have started. It then runs on under the
    /// hold, and may end at any time.
    fn hold_for_a_moment(&self, id: u64) -> Result<()> {
        let reason = |states| self.run(&format!("squeue -h -t {states} -o %r -j {id}"));
        let is_done = |verb| match self.run(&format!("scontrol {verb} {id}")) {
            Ok(_) => Ok(true),
            Err(error) if reason("PD,R")? == "JobHeldUser" => {
                bail!("job {id} is held, yet: {error}")
            }
            Err(error) if error.to_string().contains("Unable to contact") => Err(error),
            Err(_) => Ok(false),
        };
        if is_done("hold")? {
            let waits_for = reason("PD")?;
            ensure!(
                ["", "JobHeldUser"].contains(&&*waits_for),
                "held job {id} waits for {waits_for}"
            );
            is_done("release")?;
        }
        Ok(())
    }

    fn release(&self, id: u64) -> Result<()> {
        self.expect(&format!("squeue -h -o %T,%r -j {id}"), "PENDING,JobHeldUser")?;
        self.run(&format!("scontrol release {id}")).map(drop)
    }

    fn expect(&self, line: &str, wanted: &str) -> Result<()> {
        let said = self.run(line)?;
        ensure!(said == wanted, "`{line}` said {said:?}, not {wanted:?}");
        Ok(())
    }

    fn run(&self, line: &str) -> Result<String> {
        self.run_within(line, PATIENCE)
    }

    fn run_within(&self, line: &str, patience: Duration) -> Result<String> {
        tool(self.lab.command(self.uid, line).env("MUSTER_TIMEOUT", patience.as_secs().to_string()))
    }
}
