//! Holds a job's script back under `PrologFlags=DeferBatch`, until all its nodes have run their Prologs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_client::await_prologs;
use muster_proto::v1::User;
use muster_slurm::units::Unit;
use tokio::task::AbortHandle;
use tokio::time::sleep;
use tonic::{Code, Status};
use tracing::warn;

use super::{LocalSupervisors, StepRouter};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Releases each deferred script on this node once its Prologs have run, including scripts that an
/// earlier agent launched.
pub async fn release_scripts(local: LocalSupervisors, router: StepRouter) {
    let mut waits = BTreeMap::<Unit, AbortHandle>::new();
    let mut changes = local.stages.subscribe();
    loop {
        let jobs = BTreeSet::from_iter(local.stages.jobs());
        waits.extract_if(.., |job, _| !jobs.contains(job)).for_each(|(_, wait)| wait.abort());
        for job in jobs {
            let start = || tokio::spawn(release(job, local.clone(), router.clone()));
            waits.entry(job).or_insert_with(|| start().abort_handle());
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

async fn release(job: Unit, local: LocalSupervisors, router: StepRouter) {
    let nodes = loop {
        match local.stages.folder(job).awaited() {
            Ok(nodes) if nodes.is_empty() => return,
            Ok(nodes) => break nodes,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    let root = User { name: "root".into(), ..User::default() };
    let complain = |status: &Status| warn!("job {job} waits for a Prolog: {}", status.message());
    await_prologs(job, nodes, |target| router.measure(root.clone(), target), complain).await;
    while local.proceed(job).await.is_err_and(|status| status.code() == Code::Unavailable) {
        sleep(RETRY_PAUSE).await;
    }
}
