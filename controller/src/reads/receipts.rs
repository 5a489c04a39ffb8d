//! Serves signed checkpoints, and jobs' receipts.

use std::time::Duration;

use muster_proto::v1::{Answer, CheckpointQuery, ReceiptQuery};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::{Attempt, JobId};
use tokio::time::timeout;

use crate::controller::Controller;
use crate::error::RequestError;
use crate::limiter::per_user::CallSlot;
use crate::platform::Platform;
use crate::query::context::QueryContext;
use crate::tree::{EventTree, TreeError};

/// How long a query waits for a tree that is being built.
const PATIENCE: Duration = Duration::from_secs(20);

impl<P: Platform> Controller<P> {
    pub(super) async fn checkpoint(
        &self,
        heading: Answer,
        CheckpointQuery { old_size }: CheckpointQuery,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let seed = self.platform.checkpoint_seed();
        let sign = move |tree: &EventTree| {
            let key = tree.key(&seed)?;
            let proof = tree.consistency_proof(old_size, tree.checkpoint(&key))?;
            Ok((proof.to_string(), key.verifier().to_string()))
        };
        let (proof, log_key) = self.ask_tree(slot, sign).await?;
        Ok(Answer { proof, log_key, ..heading })
    }

    pub(super) async fn receipt(
        &self,
        context: QueryContext,
        query: ReceiptQuery,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let heading = context.heading();
        let attempt = slot.run_blocking::<P, _>(move || visible_attempt(&context, query)).await??;
        let seed = self.platform.checkpoint_seed();
        let cosigned = self.tree.cosigned();
        let prove =
            move |tree: &EventTree| tree.receipt(attempt, &tree.key(&seed)?, cosigned.as_ref());
        Ok(Answer { proof: self.ask_tree(slot, prove).await?.to_string(), ..heading })
    }

    /// A fault of the tree is a refusal, and never stops the controller.
    async fn ask_tree<T: Send + 'static>(
        &self,
        slot: &CallSlot,
        read: impl Fn(&EventTree) -> Result<T, TreeError> + Clone + Send + 'static,
    ) -> Result<T, RequestError> {
        let cause = match slot.serve(timeout(PATIENCE, self.read_tree(read))).await {
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the tree of the log's events is being built; try again later".into(),
        };
        Err(refuse_with(Code::Disabled, cause).into())
    }
}

/// A job that the user may not see is refused as one that does not exist.
fn visible_attempt(context: &QueryContext, query: ReceiptQuery) -> Result<Attempt, RequestError> {
    let job = JobId(query.job);
    let found = match query.attempt {
        Some(number) => context.history.live_or_ended(&context.state, Attempt { job, number })?,
        None => context.last_attempt(job)?,
    };
    let seen = found.filter(|it| context.state.has_seen(it) && context.privacy().sees_job(it));
    Ok(seen.ok_or_else(|| refuse(Code::InvalidJobId))?.attempt)
}
