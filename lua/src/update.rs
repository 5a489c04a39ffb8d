//! An update, a hold or a release as `slurm_job_modify` sees it, and the changes that the script
//! leaves.

use std::mem::discriminant;

use bytes::Bytes;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{Hold, JobChange, JobSpec, LuaAnswer, LuaUpdate, Memory};
use muster_slurm::job_options::change_rule;

use crate::fields::{self, Effect, FieldRow, asked};
use crate::job_desc::{JobDesc, Values, values_of};
use crate::value::{INFINITE, NICE_OFFSET, Rejection, Value};

fn changes(update: &LuaUpdate) -> impl Iterator<Item = &Field> {
    update.changes.iter().filter_map(|change| change.field.as_ref())
}

/// A specification that has only what the update sets.
fn requested(update: &LuaUpdate) -> JobSpec {
    let mut spec = JobSpec::default();
    for change in changes(update).filter(|it| !matches!(it, Field::AddMinutes(_) | Field::Cpus(_)))
    {
        change_rule(change).apply(&mut spec, change.clone());
    }
    spec
}

fn is_for(row: &FieldRow, change: &Field) -> bool {
    row.change.is_some_and(|own| discriminant(&own(&JobSpec::default())) == discriminant(change))
}

/// Every field that the request does not name is unset. `job` is the job as it is now.
pub fn values(job: &JobSpec, update: &LuaUpdate, gres_prefix: &str) -> Values {
    let mut values = values_of(&requested(update), gres_prefix);
    values.insert("tres_per_task", Value::Nil);
    values.insert("het_job_offset", Value::Integer(0));
    for row in fields::rows().iter().filter(|row| row.change.is_some()) {
        if !changes(update).any(|change| is_for(row, change)) {
            values.insert(row.name, row.form.unset());
        } else if values[row.name] == Value::Nil {
            // A script must be able to tell that the user clears a field.
            values.insert(row.name, Value::Text(Bytes::new()));
        }
    }
    for change in changes(update) {
        values.extend(match change {
            Field::AddMinutes(more) => {
                let minutes = i64::from(job.time_limit_minutes()) + i64::from(*more);
                Some(("time_limit", Value::Integer(minutes.clamp(0, INFINITE))))
            }
            Field::Cpus(cpus) => Some(("min_cpus", Value::integer(*cpus))),
            Field::Dependency(text) => Some(("dependency", Value::Text(text.clone().into()))),
            Field::Exclusive(false) => Some(("shared", Value::Integer(1))),
            Field::Nice(0) => Some(("nice", Value::Integer(NICE_OFFSET))),
            _ => None,
        });
    }
    if update.hold.is_some() {
        let priority = if update.hold() == Hold::None { INFINITE } else { 0 };
        values.insert("priority", Value::Integer(priority));
    }
    values
}

pub fn amend(
    desc: &mut JobDesc,
    job: &JobSpec,
    update: &LuaUpdate,
    answer: &mut LuaAnswer,
) -> Result<(), Rejection> {
    // To set a field to what the job has is no change, and so is allowed for a running job too.
    let is_idle = |row: &&FieldRow| {
        desc.asked[row.name] == row.form.unset() && *desc.get(row.name) == row.read(job)
    };
    for row in Vec::from_iter(desc.changed_rows().filter(is_idle)) {
        desc.restore(row.name);
    }
    if update.hold.is_some() {
        return leave_hold(desc, answer);
    }
    let mut spec = requested(update);
    desc.apply(&mut spec)?;
    let wrap = |field| JobChange { field: Some(field) };
    for row in desc.changed_rows().filter(|row| !matches!(row.effect, Effect::Ignored)) {
        let (change, is_set) = change_for(desc, row, &spec)?;
        answer.added.extend(is_set.then(|| wrap(change.clone())));
        answer.dropped.extend((row.name == "time_limit").then(|| wrap(Field::AddMinutes(0))));
        answer.dropped.push(wrap(change));
    }
    if desc.has_new_memory() {
        answer.dropped.push(wrap(Field::Memory(Memory::default())));
        answer.added.extend(asked(&spec).memory.map(Field::Memory).map(wrap));
    }
    answer.amendments = desc.amendments();
    Ok(())
}

/// The change for a field that the script wrote, and whether the request still asks for it.
fn change_for(desc: &JobDesc, row: &FieldRow, spec: &JobSpec) -> Result<(Field, bool), Rejection> {
    let unsupported = || Rejection::Unsupported(format!("job_desc.{} in an update", row.name));
    let value = desc.get(row.name);
    let change = row.change.ok_or_else(unsupported)?(spec);
    let mut alike = fields::rows().iter().filter(|other| is_for(other, &change));
    let is_set = alike.any(|other| *desc.get(other.name) != other.form.unset());
    match change {
        Field::Priority(0) if is_set => Err(unsupported()),
        Field::Exclusive(_) if asked(spec).exclusive_user => Err(unsupported()),
        Field::Cpus(_) => Ok((Field::Cpus(value.as_integer().unwrap_or(0) as u32), is_set)),
        _ => Ok((change, is_set)),
    }
}

/// A hold or a release changes no other field. Many scripts treat every request alike, so their
/// other writes draw a warning and do not keep a job from being held.
fn leave_hold(desc: &JobDesc, answer: &mut LuaAnswer) -> Result<(), Rejection> {
    if desc.has_changed("priority") {
        return Err(Rejection::Unsupported("job_desc.priority in a hold or a release".into()));
    }
    for amendment in desc.amendments() {
        let field = amendment.field;
        answer.message += &format!("job_submit.lua cannot set {field} in a hold or a release\n");
    }
    Ok(())
}
