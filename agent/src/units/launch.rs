//! Prepares a unit's spool folder and starts its supervisor.

use std::fs::File;
use std::io;
use std::sync::Arc;

use muster_proto::v1::{Share, outcome};
use muster_slurm::shape::visible_gpus;
use muster_slurm::units::Unit;

use super::fork_server::ForkServer;
use super::owner_groups;
use crate::blocking::blocking;
use crate::gpu::GpuMonitor;
use crate::spool::UnitFolder;
use crate::supervisor::UnitAssignment;
use crate::supervisor::protocol::fork_request::ForkRequest;

/// Starts the unit's supervisor, and returns the FIFO for its orders.
///
/// A step's cgroup is below its job's and inherits the job's GPU filter. Only a step with no GPU on
/// this node needs its own filter.
pub async fn launch_supervisor(
    unit: Unit,
    folder: UnitFolder,
    mut assignment: UnitAssignment,
    gpus: &GpuMonitor,
    forks: Arc<ForkServer>,
) -> Result<File, (outcome::Kind, String)> {
    let of_node = |detail| (outcome::Kind::NodeFault, detail);
    let mut uuids = Vec::new();
    let of_job = assignment.share().map(visible_gpus).unwrap_or_default();
    let site =
        assignment.launch.site.as_ref().filter(|_| unit.step.is_none() || !of_job.is_empty());
    if let Some(site) = site {
        let inventory = gpus.inventory(site).await;
        let own = if unit.step.is_some() { step_share(&assignment) } else { assignment.share() };
        uuids = inventory.uuids(own.map_or(&[][..], |share| &share.gpus));
        if unit.step.is_none() {
            assignment.gpu_filter = inventory.gpu_filter(&of_job).map_err(of_node)?;
        } else if withholds_gpus(&assignment) {
            assignment.gpu_filter = inventory.gpu_filter(&[]).map_err(of_node)?;
        }
        assignment
            .gpus
            .extend((!of_job.is_empty()).then(|| inventory.traits()).into_iter().flatten());
    }
    assignment.owner_groups = owner_groups::look_up(folder.spool(), &assignment.launch).await;
    let doing = format!("cannot start a supervisor in {}", folder.0.display());
    let spawned = blocking(move || spawn_supervisor(folder, &assignment, &uuids, &forks)).await;
    spawned.map_err(|error| {
        let kind = match (crate::supervisor::is_shortage(&error), unit.step) {
            (true, Some(_)) => outcome::Kind::JobFault,
            (true, None) => outcome::Kind::Lost,
            (false, _) => outcome::Kind::NodeFault,
        };
        (kind, format!("{doing}: {error}"))
    })
}

/// Whether a step has none of the GPUs that its job has on this node.
fn withholds_gpus(assignment: &UnitAssignment) -> bool {
    assignment.share().is_some_and(|of_job| !of_job.gpus.is_empty())
        && step_share(assignment).is_some_and(|share| share.gpus.is_empty())
}

fn step_share(assignment: &UnitAssignment) -> Option<&Share> {
    let shares = assignment.launch.step.iter().flat_map(|step| &step.shares);
    shares.filter_map(|part| part.share.as_ref()).find(|share| share.node == assignment.node)
}

fn spawn_supervisor(
    folder: UnitFolder,
    assignment: &UnitAssignment,
    gpus: &[String],
    forks: &ForkServer,
) -> io::Result<File> {
    let theirs = folder.create()?;
    folder.keep_gpus(gpus)?;
    folder.keep_awaited(&assignment.awaited_nodes())?;
    let ours = folder.connect()?.ok_or(io::ErrorKind::NotFound)?;
    forks.fork(&ForkRequest::new(folder, assignment, theirs)?).map(|()| ours)
}
