//! What four witnesses say after a run: the users, the jobs' own marks, `sacct`, and the logs.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use muster::local::CONTROLLERS;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{NodeChanged, Outage};
use muster_raft::{Position, Reader};
use rustix::process::Signal;

use super::faults::Absence;
use super::users::{MARKS, Submission};
use super::{Lab, NODES, tool};
use crate::check::log::{Audit, Story};

const SACCT: &str = "sacct -aDnPX -S 2000-01-01 -o jobidraw,jobname,uid,state,exitcode";

#[derive(Default)]
pub struct Evidence {
    pub submissions: Vec<Submission>,
    pub absences: Vec<Absence>,
    /// By job id and attempt.
    pub marks: BTreeMap<(u64, usize), Vec<Mark>>,
    /// By job id, as are the stories.
    pub accounts: BTreeMap<u64, Account>,
    pub stories: BTreeMap<u64, Story>,
    /// Each time that the log takes a node out of service.
    pub outages: Vec<(String, SystemTime, Outage)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    /// `began` or `ended`.
    pub what: String,
    pub name: String,
    pub node: String,
}

/// A job as `sacct` shows it.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub attempts: Vec<Row>,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub state: String,
    /// `CODE:SIGNAL`.
    pub status: String,
}

impl Evidence {
    /// Stops the controllers. Fails if they differ, or if their log breaks a rule.
    pub fn gather(lab: &Lab, submissions: Vec<Submission>, absences: Vec<Absence>) -> Result<Self> {
        let mut evidence = Self { submissions, absences, ..Self::default() };
        evidence.read_marks(&fs::read_to_string(lab.work().join(MARKS))?)?;

        let answers = lab.ask_each(|| tool(&mut lab.command(0, SACCT)))?;
        for (name, answer) in &answers {
            ensure!(*answer == answers[CONTROLLERS[0]], "sacct differs when {name} leads");
        }
        evidence.read_accounts(&answers[CONTROLLERS[0]])?;

        lab.whole()?;
        CONTROLLERS.iter().try_for_each(|name| lab.end(name, Signal::TERM))?;
        let mut chain = Vec::new();
        for name in CONTROLLERS {
            let audit = evidence.read_log(lab, name, &mut chain).context(name)?;
            ensure!(name == CONTROLLERS[0] || audit.jobs == evidence.stories, "{name} lacks jobs");
            evidence.stories = audit.jobs;
        }
        Ok(evidence)
    }

    pub fn spools_are_empty(lab: &Lab) -> Result<bool> {
        for node in NODES {
            for entry in fs::read_dir(lab.site.spool(node))? {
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
            let mark = Mark { what: what.into(), name: name.into(), node: node.into() };
            self.marks.entry((job.parse()?, attempt.parse()?)).or_default().push(mark);
        }
        Ok(())
    }

    pub(super) fn read_accounts(&mut self, text: &str) -> Result<()> {
        for line in text.lines() {
            let [job, name, uid, state, status] = Vec::from_iter(line.split('|'))[..] else {
                bail!("sacct printed {line:?}");
            };
            let account = self.accounts.entry(job.parse()?).or_default();
            (account.name, account.uid) = (name.into(), uid.parse()?);
            let state = state.split(' ').next().unwrap_or_default();
            account.attempts.push(Row { state: state.into(), status: status.into() });
        }
        Ok(())
    }

    /// `chain` holds the entries of the logs that were read before, which this one must agree with.
    fn read_log(&mut self, lab: &Lab, name: &str, chain: &mut Vec<Position>) -> Result<Audit> {
        let mut audit = Audit::default();
        for (index, entry) in Reader::folder(lab.site.data(name).join("log"))?.enumerate() {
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
