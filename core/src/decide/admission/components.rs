//! Checks that the components of a heterogeneous job make a whole.

use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::{Component, JobSpec, JobSubmitted, Refusal};
use muster_slurm::limits::COMPONENTS;
use muster_slurm::refusal::{Code, refuse, refuse_with};

use crate::schedule::crowd_each_other;
use crate::state::State;

/// Gives each component its place. What concerns the job as a whole is left to the first.
pub(super) fn link(state: &State, specs: &mut [JobSpec]) -> Result<(), Refusal> {
    let count = specs.len() as u32;
    let [first, others @ ..] = specs else { return Ok(()) };
    if others.is_empty() {
        return Ok(());
    }
    if others.len() >= COMPONENTS {
        return Err(refuse_with(Code::TooLarge, format!("a job may have {COMPONENTS} components")));
    }
    for other in others {
        if !other.dependency.is_empty() && other.dependency != first.dependency {
            let detail = "only a job's first component may have a dependency";
            return Err(refuse_with(Code::InvalidDependency, detail));
        }
        let is_batch = first.kind() == JobKind::Batch;
        other.set_kind(if is_batch { JobKind::Batch } else { JobKind::Unattended });
        other.requeue = first.requeue;
        other.expedite = first.expedite;
        other.dependency.clear();
        other.mail_types.clear();
    }
    for (spec, offset) in specs.iter_mut().zip(0..) {
        if !spec.array.is_empty() {
            return Err(refuse_with(Code::InvalidArray, "a heterogeneous job cannot be an array"));
        }
        spec.component = Some(Component { first: state.next_job_id().0, offset, count });
    }
    Ok(())
}

pub(super) fn check_room(state: &State, jobs: &[JobSubmitted]) -> Result<(), Refusal> {
    let specs = Vec::from_iter(jobs.iter().flat_map(|job| &job.spec));
    if specs.len() > 1 && crowd_each_other(state, &specs) {
        let advice = "each of its components would fit, but not all at once";
        return Err(Refusal { advice: vec![advice.into()], ..refuse(Code::NoSuchNodes) });
    }
    Ok(())
}
