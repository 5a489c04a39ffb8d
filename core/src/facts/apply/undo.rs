//! Folds the events that only an undo causes.

use std::collections::BTreeMap;

use muster_proto::v1::{JobAge, Undone};
use muster_slurm::tres::Tres;
use muster_slurm::units::{JobId, Time};

use super::fields::{Result, need};
use crate::facts::Facts;
use crate::facts::change::FactsChange;
use crate::facts::meters::Payer;
use crate::facts::records::job::Job;

impl Facts {
    pub(super) fn note_undo(&mut self, undone: &Undone) -> Result<()> {
        self.history_revision += 1;
        for usage in &undone.usage {
            let payer = need(usage.payer.clone(), "payer")?.into();
            let heir = (usage.heir != 0).then_some(Payer::Association(usage.heir));
            let used = amounts(&usage.used)?;
            self.meters.give_back(payer, heir, &used, &amounts(&usage.imported)?, self.now);
        }
        Ok(())
    }

    pub(super) fn restore_age(&mut self, age: &JobAge) -> Result<FactsChange> {
        let old = self.find(JobId(age.job), Job::is_pending)?;
        self.restore_place(age);
        let new = self.revise(&old, |job| job.eligible = age.eligible_ms.map(Time));
        Ok(FactsChange::Revised { old, new })
    }

    /// Gives a job back its place among the accruing jobs, if it had one.
    pub(super) fn restore_place(&mut self, age: &JobAge) {
        self.accruing.extend(age.accrue_ms.map(|since| (JobId(age.job), Time(since))));
    }
}

fn amounts(decimals: &BTreeMap<String, String>) -> Result<Tres> {
    let mut tres = Tres::default();
    for (name, amount) in decimals {
        tres.set(name, need(amount.parse().ok(), "amount")?);
    }
    Ok(tres)
}
