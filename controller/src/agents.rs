//! Connects an agent's stream to the leader's loop: reports go in, and orders come out.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};
use muster_core::sessions::NodeOrder;
use muster_core::view::redact_order;
use muster_proto::v1::{Order, Report, order, report};
use muster_raft::Runtime;
use muster_slurm::units::Time;
use tokio::sync::mpsc;

use crate::controller::Controller;
use crate::error::Unavailable;
use crate::leader::handle::{LeaderHandle, NodeMessage, SessionId};
use crate::payload;
use crate::platform::Platform;

impl<P: Platform> Controller<P> {
    /// Runs an agent's session. The first report must be a hello, and the stream of orders ends
    /// with the session. `admitted` is the time of admission in the agent's certificate.
    pub async fn attend(
        self: Arc<Self>,
        node: String,
        admitted: Time,
        mut reports: impl Stream<Item = Report> + Send + Unpin + 'static,
    ) -> Result<BoxStream<'static, Order>, Unavailable> {
        let Some(report::Kind::Hello(hello)) = reports.next().await.and_then(|report| report.kind)
        else {
            return Err(Unavailable);
        };
        let LeaderHandle { nodes, term, .. } = self.leader()?;
        let session = SessionId(self.next_session.fetch_add(1, Ordering::Relaxed));
        let (orders, node_orders) = mpsc::unbounded_channel();
        nodes
            .send(NodeMessage::Hello { node: node.clone(), admitted, session, hello, orders })
            .await
            .or(Err(Unavailable))?;
        P::Runtime::spawn(async move {
            // A kind of report that this build does not know is skipped.
            let mut reports = reports
                .filter_map(|report| std::future::ready(report.kind))
                .map(Some)
                .chain(stream::iter([None]));
            while let Some(report) = reports.next().await {
                if nodes
                    .send(NodeMessage::Report { node: node.clone(), session, report })
                    .await
                    .is_err()
                {
                    break;
                }
            }
        });
        let orders =
            stream::unfold((self, node_orders), move |(controller, mut node_orders)| async move {
                let kind = controller.complete_order(node_orders.recv().await?).await.ok()?;
                Some((Order { term, kind: Some(kind) }, (controller, node_orders)))
            });
        Ok(orders.boxed())
    }

    /// Redacts an order, and adds the payload to a launch. If the job has meanwhile ended and its
    /// payload was erased, this fails and the session ends. The next session repairs the
    /// difference.
    async fn complete_order(
        self: &Arc<Self>,
        mut node_order: NodeOrder,
    ) -> Result<order::Kind, Unavailable> {
        redact_order(&self.replica.state(), &mut node_order.order);
        if let (order::Kind::Launch(launch), Some(names)) =
            (&mut node_order.order, node_order.payload)
        {
            let parts =
                self.payload_parts(names).await.map_err(|error| self.storage_failed(error))?;
            if parts.contains(&None) {
                return Err(Unavailable);
            }
            launch.payload =
                Some(payload::join(parts).map_err(|error| self.storage_failed(error.into()))?);
        }
        Ok(node_order.order)
    }
}
