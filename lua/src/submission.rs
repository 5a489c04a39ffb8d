//! A new job as `slurm_job_submit` sees it, and the job that the script leaves.

use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{JobSpec, LuaAnswer, LuaSubmission};

use crate::fields::{self, asked_mut};
use crate::job_desc::{JobDesc, Values, secret_amendment, values_of};
use crate::value::{NO_VAL, Rejection, Value};

pub fn values(spec: &JobSpec, submission: &LuaSubmission, gres_prefix: &str) -> Values {
    let mut values = values_of(spec, gres_prefix);
    values.insert("argc", Value::integer(submission.words.len()));
    values.extend(submission.component.map(|offset| ("het_job_offset", Value::integer(offset))));
    if !submission.script.is_empty() {
        values.insert("script", Value::Text(submission.script.clone()));
    }
    if spec.kind() == Kind::Batch && spec.stdin.is_empty() {
        values.insert("std_in", Value::text("/dev/null"));
    }
    values
}

/// `answer` already has the variables that the script set.
pub fn amend(desc: &JobDesc, mut spec: JobSpec, answer: &mut LuaAnswer) -> Result<(), Rejection> {
    desc.apply(&mut spec)?;
    keep_min_cpus(desc, &mut spec);
    if desc.has_changed("script") {
        const SCRIPT_MISSING: Rejection = Rejection::Invalid(2009);
        if desc.asked["script"] == Value::Nil {
            return Err(Rejection::Unsupported("job_desc.script for a job that has none".into()));
        }
        let script = Some(desc.get("script").bytes()).filter(|script| !script.is_empty());
        answer.script = Some(script.ok_or(SCRIPT_MISSING)?);
    }
    answer.amendments = desc.amendments();
    answer.amendments.extend(answer.environment.first().map(|_| secret_amendment("environment")));
    answer.spec = Some(spec);
    Ok(())
}

/// Slurm gives `min_cpus` to a job that has no count of tasks. Muster has no such total, and more
/// tasks would run a program more often. So the job gets an even share on a fixed number of nodes.
fn keep_min_cpus(desc: &JobDesc, spec: &mut JobSpec) {
    let asked = asked_mut(spec);
    let per_task = asked.cpus_per_task.unwrap_or(1).max(1);
    let least = desc.get("min_cpus").as_integer().filter(|cpus| *cpus < NO_VAL).unwrap_or(0) as u32;
    let least = least - least % per_task;
    if asked.tasks.is_some() || least <= fields::cpus(asked) {
        return;
    }
    let nodes = match (fields::min_nodes(asked), asked.tasks_per_node) {
        (None, Some(tasks)) => least.div_ceil(tasks.saturating_mul(per_task).max(1)),
        (nodes, _) => nodes.unwrap_or(1),
    };
    (asked.min_nodes, asked.max_nodes) = (Some(nodes), Some(nodes));
    if asked.tasks_per_node.is_none() {
        asked.min_cpus_per_node = asked.min_cpus_per_node.max(Some(least.div_ceil(nodes)));
    }
}
