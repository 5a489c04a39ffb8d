//! Times two things that should not depend on the queue's length: a partition's update, and a start
//! behind a blocked job.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use muster_proto::v1::amend::Subject;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Amend, Cancel, JobFilter, JobView, Resources, Setting, User, reply};
use tokio::time::sleep;

use super::{POLL, SPAN, ScaleRun, row};
use crate::measure::median;
use crate::workload;

const ROUNDS: u32 = 9;

/// The workload's cluster, with its first node moved to the partition `short`.
pub(super) fn conf(nodes: u32) -> String {
    let others = format!("Nodes=n[000001-{:06}]", nodes - 1);
    workload::conf(nodes).replace("Nodes=ALL", &others)
        + "PartitionName=short Nodes=n000000 PriorityTier=2\n"
}

impl ScaleRun {
    pub(super) async fn update_partition(&self) -> Result<()> {
        for key in ["PriorityJobFactor", "MaxTime"] {
            let mut times = Vec::new();
            for round in 0..ROUNDS {
                let began = Instant::now();
                let settings = vec![Setting { key: key.into(), value: (5000 + round).to_string() }];
                let subject = Some(Subject::UpdatePartition("main".into()));
                self.users
                    .execute(User::default(), Action::Amend(Amend { subject, settings }))
                    .await?;
                times.push(began.elapsed());
                sleep(2 * POLL).await;
            }
            row(&format!("an update of {key}"), format_args!("{:.1?}", median(times)));
        }
        Ok(())
    }

    /// The partition `short` has a node of its own. One job takes half of it and the next waits for
    /// all of it, so each later job starts only by backfill.
    pub(super) async fn backfill(&self) -> Result<()> {
        self.submit_short(32, 600).await?;
        let blocked = self.submit_short(64, 600).await?;
        self.wait_for(blocked, |job| job.forecast.is_some()).await?;
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let job = self.submit_short(1, 5).await?;
            self.wait_for(job, |job| job.start_ms.is_some()).await?;
            times.push(began.elapsed());
            sleep(3 * POLL).await;
        }
        ensure!(self.users.job(blocked).await?.start_ms.is_none(), "no job was blocked");
        row("a start behind a blocked job", format_args!("{:.1?}", median(times)));
        let filter = Some(JobFilter { partitions: vec!["short".into()], ..<_>::default() });
        let cancel = Action::Cancel(Cancel { filter, ..<_>::default() });
        self.users.execute(workload::user(0), cancel).await.map(drop)
    }

    async fn submit_short(&self, cpus: u32, minutes: u32) -> Result<u64> {
        let (_, mut submit) = workload::job(&mut fastrand::Rng::with_seed(1), 10);
        let spec = submit.spec.get_or_insert_default();
        spec.partitions = vec!["short".into()];
        spec.time_limit_minutes = Some(minutes);
        spec.resources = Some(Resources { cpus_per_task: Some(cpus), ..<_>::default() });
        match self.users.execute(workload::user(0), Action::Submit(submit)).await? {
            reply::Result::Submitted(submitted) => Ok(submitted.job),
            other => bail!("a job is not taken: {other:?}"),
        }
    }

    async fn wait_for(&self, job: u64, holds: fn(&JobView) -> bool) -> Result<()> {
        let began = Instant::now();
        while !holds(&self.users.job(job).await?) {
            ensure!(began.elapsed() < 6 * SPAN, "job {job} is not scheduled");
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
