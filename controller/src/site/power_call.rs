//! The calls of `ResumeProgram`, `SuspendProgram`, `ResumeFailProgram` and `RebootProgram`, as Slurm
//! makes them.

use std::collections::{BTreeMap, BTreeSet};

use muster_core::facts::Job;
use muster_core::state::State;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::{ProgramDue, ProgramKind};
use muster_slurm::syntax::hostlist;
use serde_json::{Value, json};

use super::job_variables::oversubscribe;
use crate::platform::ProgramCall;

/// The call for those of the nodes that have not moved on since the program fell due, if there are any.
pub(super) fn of(state: &State, due: &ProgramDue) -> Option<ProgramCall> {
    let power = state.config().power.as_ref()?;
    let (program, phases): (_, &[Phase]) = match due.kind() {
        ProgramKind::Resume => (&power.resume_program, &[Phase::PoweringUp]),
        ProgramKind::Suspend => {
            (&power.suspend_program, &[Phase::PoweringDown, Phase::PoweredDown])
        }
        ProgramKind::ResumeFail => {
            (&power.resume_fail_program, &[Phase::PoweringDown, Phase::PoweredDown])
        }
        ProgramKind::Reboot => (&power.reboot_program, &[Phase::Rebooting]),
        _ => return None,
    };
    let mut nodes = hostlist::expand(&due.nodes).ok().filter(|_| !program.is_empty())?;
    nodes
        .retain(|node| state.node(node).is_some_and(|known| phases.contains(&known.power.phase())));
    let list =
        if due.kind() == ProgramKind::Reboot { nodes.join(",") } else { hostlist::fold(&nodes) };
    let mut call =
        ProgramCall { program: program.clone(), arguments: vec![list], ..<_>::default() };
    if due.kind() == ProgramKind::Resume {
        call.input = resume_file(state, &nodes).to_string().into();
        call.input_variable = Some("SLURM_RESUME_FILE");
    }
    (!nodes.is_empty()).then_some(call)
}

fn resume_file(state: &State, nodes: &[String]) -> Value {
    let resumed = BTreeSet::from_iter(nodes.iter().map(String::as_str));
    let jobs = nodes.iter().flat_map(|node| state.jobs_on(node)).map(|job| (job.id(), &**job));
    let describe = |job: &Job| {
        let run = job.running()?;
        let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Some(json!({
            "extra": unless_empty(&job.spec.extra),
            "job_id": job.id().0,
            "features": job.spec.resources.as_ref().and_then(|asked| unless_empty(&asked.constraint)),
            "nodes_alloc": hostlist::fold(run.nodes()),
            "nodes_resume": hostlist::fold(run.nodes().filter(|node| resumed.contains(node))),
            "oversubscribe": oversubscribe(state, job),
            "partition": run.allocation.partition,
            "reservation": unless_empty(&job.spec.reservation),
        }))
    };
    let jobs = Vec::from_iter(BTreeMap::from_iter(jobs).into_values().filter_map(describe));
    json!({ "jobs": jobs, "all_nodes_resume": hostlist::fold(nodes) })
}
