//! Collects four accounts of a run: what users were told, the marks that jobs wrote, `sacct`, and the
//! logs.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use muster::local::CONTROLLERS;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{NodeChanged, Outage};
use muster_raft::{LogReader, Position};
use nix::sys::signal::Signal;

use super::faults::NodeAbsence;
use super::users::{MARKS, UserSubmission};
use super::{LabCluster, NODES, tool};
use crate::check::log::{LogModel, LoggedJob};

const SACCT: &str = "sacct -aDnPX -S 2000-01-01 -o jobidraw,jobname,uid,state,exitcode";

#[derive(Default)]
pub struct RunEvidence {
    pub submissions: Vec<UserSubmission>,
    pub absences: Vec<NodeAbsence>,
    /// By job id and attempt.
    pub marks: BTreeMap<(u64, usize), Vec<JobTraceLine>>,
    /// By job id.
    pub sacct_jobs: BTreeMap<u64, SacctJob>,
    pub logged_jobs: BTreeMap<u64, LoggedJob>,
    /// Each time that the log takes a node out of service.
    pub outages: Vec<(String, SystemTime, Outage)>,
}

/// A line that a job's script wrote to the file of marks as it began or ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobTraceLine {
    /// `began` or `ended`.
    pub what: String,
    pub name: String,
    pub node: String,
}

/// A job as `sacct` shows it.
#[derive(Clone, Debug, Default)]
pub struct SacctJob {
    pub name: String,
    pub uid: u32,
    pub attempts: Vec<SacctAttempt>,
}

#[derive(Clone, Debug)]
pub struct SacctAttempt {
    pub state: String,
    /// `CODE:SIGNAL`.
    pub status: String,
}

impl RunEvidence {
    /// Stops the controllers. Fails if they differ, or if their log breaks a rule.
    pub fn gather(
        lab: &LabCluster,
        submissions: Vec<UserSubmission>,
        absences: Vec<NodeAbsence>,
    ) -> Result<Self> {
        let mut evidence = Self { submissions, absences, ..Self::default() };
        evidence.read_marks(&fs::read_to_string(lab.work().join(MARKS))?)?;

        let answers = lab.ask_each(|| tool(&mut lab.command(0, SACCT)))?;
        for (name, answer) in &answers {
            ensure!(*answer == answers[CONTROLLERS[0]], "sacct differs when {name} leads");
        }
        evidence.read_sacct(&answers[CONTROLLERS[0]])?;

        lab.whole()?;
        CONTROLLERS.iter().try_for_each(|name| lab.end(name, Signal::SIGTERM))?;
        let mut chain = Vec::new();
        for name in CONTROLLERS {
            let audit = evidence.read_log(lab, name, &mut chain).context(name)?;
            ensure!(
                name == CONTROLLERS[0] || audit.jobs == evidence.logged_jobs,
                "{name} lacks jobs"
            );
            evidence.logged_jobs = audit.jobs;
        }
        Ok(evidence)
    }

    pub fn spools_are_empty(lab: &LabCluster) -> Result<bool> {
        for node in NODES {
            for entry in fs::read_dir(lab.local.spool(node))? {
                if entry?.file_name().as_encoded_bytes()[0].is_ascii_digit() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub(super) fn read_marks(&mut self, text: &str) -> Result<()> {
        for line in text.lines() {
            let [what, job, attempt, name, node] = Vec::from_iter(line.split(' '))[..] else {
                bail!("a job left the mark {line:?}");
            };
            let mark = JobTraceLine { what: what.into(), name: name.into(), node: node.into() };
            self.marks.entry((job.parse()?, attempt.parse()?)).or_default().push(mark);
        }
        Ok(())
    }

    pub(super) fn read_sacct(&mut self, text: &str) -> Result<()> {
        for line in text.lines() {
            let [job, name, uid, state, status] = Vec::from_iter(line.split('|'))[..] else {
                bail!("sacct printed {line:?}");
            };
            let account = self.sacct_jobs.entry(job.parse()?).or_default();
            account.name = name.into();
            account.uid = uid.parse()?;
            let state = state.split(' ').next().unwrap_or_default();
            account.attempts.push(SacctAttempt { state: state.into(), status: status.into() });
        }
        Ok(())
    }

    /// `chain` holds the entries of the logs that were read before, which this one must agree with.
    fn read_log(
        &mut self,
        lab: &LabCluster,
        name: &str,
        chain: &mut Vec<Position>,
    ) -> Result<LogModel> {
        let mut audit = LogModel::default();
        for (index, entry) in LogReader::folder(lab.local.data(name).join("log"))?.enumerate() {
            let entry = entry?;
            let batch = audit.follow(&entry)?.unwrap_or_default();
            if let Some(known) = chain.get(index) {
                ensure!(*known == entry.position, "entry {index} differs from another log's");
                continue;
            }
            chain.push(entry.position);
            let when = SystemTime::UNIX_EPOCH + Duration::from_millis(batch.time_ms.try_into()?);
            for event in batch.transactions.into_iter().flat_map(|it| it.events) {
                if let Some(Kind::NodeChanged(NodeChanged { node, outage })) = event.kind {
                    self.outages.extend(outage.map(|outage| (node, when, outage)));
                }
            }
        }
        Ok(audit)
    }
}
