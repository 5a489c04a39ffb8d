//! `--x11`: opens a display on a job's nodes, and joins its clients to the user's X server.
//!
//! `server` finds that server and its cookie, which never leaves this host. One `NodeForwarder` for
//! each node keeps a call to the job's supervisor open.

mod forwarder;
mod server;

use std::rc::Rc;

use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::{Open, Share, Target, UnitId, X11Request};
use muster_slurm::syntax::look_up;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::forwarder::NodeForwarder;
use self::server::XServer;
use crate::allocation::{AllocationRequester, HeldAllocation};
use crate::host::signals::CaughtSignals;
use crate::job::invalid;
use crate::options::{Opt, put};
use crate::step_io::STREAMS_PER_CONNECTION;

/// The nodes of an allocation that get a display.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum X11Nodes {
    All,
    First,
    Last,
}

impl X11Nodes {
    pub fn option<S: AsMut<Option<Self>>>() -> Opt<S> {
        // A script runs on its job's first node.
        const NAMES: [(&str, X11Nodes); 4] = [
            ("all", X11Nodes::All),
            ("batch", X11Nodes::First),
            ("first", X11Nodes::First),
            ("last", X11Nodes::Last),
        ];
        Opt::<S>::optional("x11", "NODES").does(
            "Forward X11 from the job's nodes: all, or the batch, first or last one",
            |s, v| {
                let nodes = v.given.map_or(Some(Self::All), |_| look_up(&NAMES, &v.text()));
                let nodes = nodes.ok_or_else(|| invalid(v, "expected all, batch, first or last"));
                put(s.as_mut(), nodes.map(Some))
            },
        )
    }

    fn of(self, shares: &[Share]) -> &[Share] {
        match self {
            Self::All => shares,
            Self::First => &shares[..shares.len().min(1)],
            Self::Last => &shares[shares.len().saturating_sub(1)..],
        }
    }
}

/// Call [`Self::prepare`] before the job is submitted, and [`Self::start`] once it runs. X clients are
/// served until this is dropped.
pub struct X11Forwarding {
    /// Names this command to the nodes. It is never 0.
    pub id: u64,
    nodes: X11Nodes,
    server: Rc<XServer>,
    forwarders: JoinSet<()>,
}

impl X11Forwarding {
    /// Fails unless the X server admits this user, so that no job waits in the queue in vain.
    pub async fn prepare(nodes: Option<X11Nodes>) -> Result<Option<Self>, Exit> {
        let Some(nodes) = nodes else { return Ok(None) };
        let server = Rc::new(XServer::find().await?);
        Ok(Some(Self { id: fastrand::u64(1..), nodes, server, forwarders: JoinSet::new() }))
    }

    /// Returns once each chosen node of each job has its display. If the command has made the jobs,
    /// `is_own` is true: the displays then serve all steps, and a failure releases the jobs.
    pub async fn start(
        &mut self,
        requester: &AllocationRequester,
        connection: &mut ClusterConnection,
        signals: &mut CaughtSignals,
        jobs: &mut [HeldAllocation],
        is_own: bool,
    ) -> Result<(), Exit> {
        let mut targets = Vec::new();
        for HeldAllocation { job, .. } in &*jobs {
            let unit = Some(UnitId { job: job.id, attempt: job.attempt, step: None });
            let shares = job.allocation.iter().flat_map(|it| self.nodes.of(&it.shares));
            targets.extend(shares.map(|share| Target { node: share.node.clone(), unit, uid: 0 }));
        }
        // Several components of a step may be in one job.
        targets.sort_by_key(|target| (target.unit.map(|unit| unit.job), target.node.clone()));
        targets.dedup();
        let (report, mut reports) = mpsc::unbounded_channel();
        let x11 = X11Request { screen: self.server.screen, is_for_job: is_own, is_resumed: false };
        for targets in targets.chunks(STREAMS_PER_CONNECTION) {
            let stub = connection.reconnecting_stub();
            for target in targets {
                let target = Some(target.clone());
                let forwarder = NodeForwarder {
                    stub: stub.clone(),
                    open: Open { target, client: self.id, launcher: false, x11: Some(x11) },
                    server: self.server.clone(),
                    report: Some(report.clone()),
                };
                self.forwarders.spawn_local(forwarder.run());
            }
        }
        // A node where the job has ended reports nothing, and the job's end then says why.
        let opened = async {
            for _ in &targets {
                reports.recv().await.unwrap_or(Ok(()))?;
            }
            Ok(())
        };
        match is_own {
            true => requester.await_or_release(connection, signals, &mut jobs[0], opened).await,
            false => requester.await_in_job(signals, &mut jobs[0], opened).await,
        }
    }
}
