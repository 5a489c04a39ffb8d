//! `job_desc`: the values that a script reads and writes. A write changes only the value, as in
//! Slurm. What differs once the script has returned is then put into the job.

use std::collections::BTreeMap;

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{Amendment, JobSpec, LuaCall, memory};
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::shape;
use serde_json::json;

use crate::fields::{self, Effect, FieldRow, asked, asked_mut};
use crate::tres;
use crate::value::{MEM_PER_CPU, NO_VAL, NO_VAL16, NO_VAL64, Rejection, Value};

pub type Values = BTreeMap<&'static str, Value>;

const ALIASES: [(&str, &str); 4] = [
    ("gres", "tres_per_node"),
    ("ntasks_per_tres", "ntasks_per_gpu"),
    ("oversubscribe", "shared"),
    ("pack_job_offset", "het_job_offset"),
];

/// The fields whose entries begin with `JobSubmitGresPrefix`.
const PREFIXED: [&str; 6] = [
    "cpus_per_tres",
    "mem_per_tres",
    "tres_per_job",
    "tres_per_node",
    "tres_per_socket",
    "tres_per_task",
];

/// These two and [`PN_MIN_MEMORY`] are three views of one value.
pub const MEMORY: [(&str, memory::Per); 2] =
    [("min_mem_per_node", memory::Per::Node), ("min_mem_per_cpu", memory::Per::Cpu)];
const PN_MIN_MEMORY: &str = "pn_min_memory";

pub struct JobDesc<'a> {
    /// The values as the user's request gave them.
    pub asked: Values,
    now: Values,
    gres_prefix: &'a str,
}

pub fn canonical(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name)
}

/// The fields that `job_desc` and `job_rec` have in common with a specification.
pub fn values_of(spec: &JobSpec, gres_prefix: &str) -> Values {
    let mut values = Values::from_iter(fields::rows().iter().map(|row| (row.name, row.read(spec))));
    for name in PREFIXED {
        values.insert(name, Value::text(tres::with_prefix(&values[name].string(), gres_prefix)));
    }
    let memory = MEMORY.iter().find_map(|&(_, per)| Some((per, fields::mib(spec, per)?)));
    put_memory(&mut values, memory);
    let tasks_per_core = asked(spec).tasks_per_core.map_or(NO_VAL16, i64::from);
    values.extend([
        ("alloc_node", Value::text(&spec.submit_host)),
        ("network", Value::text(&spec.network)),
        ("ntasks_per_core", Value::Integer(tasks_per_core)),
    ]);
    values
}

fn put_memory(values: &mut Values, memory: Option<(memory::Per, u64)>) {
    for (name, per) in MEMORY {
        let own = memory.filter(|(kind, _)| *kind == per);
        values.insert(name, own.map_or(Value::Nil, |(_, mib)| Value::integer(mib)));
    }
    let flagged = match memory {
        None => Value::Float(NO_VAL64),
        Some((memory::Per::Cpu, mib)) => Value::Float(MEM_PER_CPU + mib as f64),
        Some((_, mib)) => Value::integer(mib),
    };
    values.insert(PN_MIN_MEMORY, flagged);
}

impl<'a> JobDesc<'a> {
    /// `asked` begins as [`values_of`] gives it.
    pub fn new(mut asked: Values, call: &LuaCall, gres_prefix: &'a str) -> Self {
        let owner = call.owner.clone().unwrap_or_default();
        asked.extend([
            ("assoc_comment", Value::text(&call.association_comment)),
            ("assoc_qos", Value::text(call.allowed_qos.join(","))),
            ("cron_job", Value::Boolean(false)),
            ("default_account", Value::text(&call.default_account)),
            ("default_qos", Value::text(&call.default_qos)),
            ("group_id", Value::integer(owner.gid)),
            ("user_id", Value::integer(owner.uid)),
            ("user_name", Value::text(&owner.name)),
        ]);
        let zeros = ["argc", "boards_per_node", "ntasks_per_board", "sockets_per_board"];
        for name in zeros.into_iter().chain(["spank_job_env_size"]) {
            asked.entry(name).or_insert(Value::Integer(0));
        }
        asked.entry("het_job_offset").or_insert(Value::Integer(NO_VAL));
        Self { now: asked.clone(), asked, gres_prefix }
    }

    pub fn get(&self, name: &str) -> &Value {
        self.now.get(canonical(name)).unwrap_or(&Value::Nil)
    }

    pub fn is_memory(name: &str) -> bool {
        name == PN_MIN_MEMORY || MEMORY.iter().any(|(known, _)| *known == name)
    }

    pub fn set_memory(&mut self, name: &str, number: f64) {
        // A float cannot hold a size and the flag exactly, so the old value is not read back.
        if self.now[PN_MIN_MEMORY] == Value::Float(number) {
            return;
        }
        let memory = match number {
            NO_VAL64.. => None,
            MEM_PER_CPU.. => Some((memory::Per::Cpu, (number - MEM_PER_CPU) as u64)),
            _ if name == "min_mem_per_cpu" => Some((memory::Per::Cpu, number as u64)),
            _ => Some((memory::Per::Node, number as u64)),
        };
        put_memory(&mut self.now, memory);
    }

    pub fn set(&mut self, row: &FieldRow, value: Value) {
        let value = match PREFIXED.contains(&row.name) {
            true => Value::text(tres::with_prefix(&value.string(), self.gres_prefix)),
            false => value,
        };
        self.now.insert(row.name, value);
    }

    /// Takes back the script's writes to a field.
    pub fn restore(&mut self, name: &'static str) {
        self.now.insert(name, self.asked[name].clone());
    }

    pub fn has_changed(&self, name: &str) -> bool {
        self.now.get(name) != self.asked.get(name)
    }

    pub fn changed_rows(&self) -> impl Iterator<Item = &'static FieldRow> {
        fields::rows().iter().filter(|row| self.has_changed(row.name))
    }

    pub fn has_new_memory(&self) -> bool {
        MEMORY.iter().any(|(name, _)| self.has_changed(name))
    }

    /// Puts the changed values into the job, apart from `min_cpus` and `script`.
    pub fn apply(&self, spec: &mut JobSpec) -> Result<(), Rejection> {
        for (name, per) in MEMORY.into_iter().filter(|(name, _)| self.has_changed(name)) {
            fields::set_memory(spec, per, self.get(name).as_integer().map(i64::unsigned_abs))?;
        }
        for row in self.changed_rows() {
            let value = Some(self.get(row.name)).filter(|value| **value != row.form.unset());
            match row.effect {
                Effect::Sets(set) => set(spec, value.unwrap_or(&Value::Nil))?,
                Effect::Joint => {}
                Effect::Ignored => eprintln!("job_submit.lua: job_desc.{} has no effect", row.name),
                Effect::Unsupported => {
                    return Err(Rejection::Unsupported(format!("job_desc.{}", row.name)));
                }
            }
        }
        if self.has_changed("min_nodes") || self.has_changed("max_nodes") {
            const INVALID_NODE_COUNT: Rejection = Rejection::Invalid(2006);
            let asked = asked_mut(spec);
            asked.node_counts.clear();
            if asked.max_nodes.is_some_and(|most| asked.min_nodes > Some(most)) {
                return Err(INVALID_NODE_COUNT);
            }
        }
        let mut counts_gpus = tres::FIELDS.iter().map(|(name, _)| *name).chain(["ntasks_per_gpu"]);
        if counts_gpus.any(|name| self.has_changed(name)) { self.apply_tres(spec) } else { Ok(()) }
    }

    fn apply_tres(&self, spec: &mut JobSpec) -> Result<(), Rejection> {
        let asked = asked_mut(spec);
        let mut gpus = Vec::new();
        for (name, per) in tres::FIELDS {
            let request = tres::parse(name, &self.get(name).string(), per)?;
            gpus.extend(request.gpus);
            if per == Per::Node {
                asked.counted = request.others;
            }
            if self.has_changed(name) && !self.has_changed("cpus_per_task") {
                asked.cpus_per_task = request.cpus.or(asked.cpus_per_task);
            }
        }
        shape::settle_gpus(asked, gpus).or(Err(tres::INVALID_GRES))
    }

    pub fn amendments(&self) -> Vec<Amendment> {
        let acts = |row: &&FieldRow| !matches!(row.effect, Effect::Ignored);
        let rows = self.changed_rows().filter(acts).map(|row| (row.name, row.form.unset()));
        let memory = MEMORY.iter().filter(|(name, _)| self.has_changed(name));
        let amendment = |(name, unset): (&str, Value)| {
            let json = |value: &Value| match value {
                _ if *value == unset => json!(null),
                Value::Text(_) => json!(value.string()),
                _ => json!(value.as_integer()),
            };
            let [from, to] = [&self.asked[name], self.get(name)].map(json);
            let [from, to] = [from, to].map(|json| format!("{:.NAME_BYTES$}", json.to_string()));
            Amendment { field: name.into(), from, to, ..Amendment::default() }
        };
        let all = rows.chain(memory.map(|(name, _)| (*name, Value::Nil)));
        all.map(
            |field| if field.0 == "script" { secret_amendment("script") } else { amendment(field) },
        )
        .collect()
    }
}

/// Records that a part of the payload was changed, without its values.
pub fn secret_amendment(field: &str) -> Amendment {
    let hidden = json!("(not logged)").to_string();
    Amendment { field: field.into(), from: hidden.clone(), to: hidden, ..Amendment::default() }
}
