//! Measures the leader's time and memory for one job on every node, with a step across all of them.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{Environment, JobSpec, Payload, Resources, StartStep, StepSpec, Submit};
use tokio::time::sleep;

use super::{POLL, ScaleRun, row};
use crate::measure::{PeakMemoryMeter, mib};
use crate::workload;

/// The environment is the size of a login shell's with some modules loaded.
const VARIABLES: usize = 100;
const VARIABLE_BYTES: usize = 100;

impl ScaleRun {
    pub(super) async fn span_all(&mut self, nodes: u32) -> Result<()> {
        for input in self.fleets.iter_mut().filter_map(|fleet| fleet.stdin.as_mut()) {
            writeln!(input, "1000")?;
        }
        self.cluster.muster("sacctmgr -Qi modify account a0 set GrpTRES=cpu=-1")?;
        let leader = PeakMemoryMeter::watch(self.cluster.pid(&self.cluster.muster("leader")?)?)?;
        let began = Instant::now();
        let resources =
            Resources { min_nodes: Some(nodes), tasks_per_node: Some(64), ..<_>::default() };
        let spec =
            JobSpec { resources: Some(resources), kind: Kind::Unattended.into(), ..<_>::default() };
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..<_>::default() };
        self.users.execute(workload::user(0), Action::Submit(submit)).await?;

        let variables = vec![vec![b'x'; VARIABLE_BYTES].into(); VARIABLES];
        let environment = Some(Environment { variables, ..Environment::default() });
        let payload = Some(Payload { environment, ..Payload::default() });
        let step = StartStep { job: 1, spec: Some(StepSpec::default()), payload, ..<_>::default() };
        self.users.execute(workload::user(0), Action::StartStep(step)).await?;
        // A light node ends its part within a second of getting it.
        while self.cluster.muster("sacct -nPj 1.0 -o State")?.contains("RUNNING") {
            sleep(5 * POLL).await;
        }
        row(
            "a job and a step on all nodes",
            format_args!("{:.1?} until the step has ended", began.elapsed()),
        );
        row("added to the leader, at most", format_args!("{:.0} MiB", mib(leader.added()?)));
        Ok(())
    }
}
