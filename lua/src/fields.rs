//! One row for each field of `job_desc` that Slurm lets a script write: how it is read from a job,
//! and what a write does. The fields that a script can only read are in `job_desc.rs`.

use std::sync::LazyLock;

use bytes::Bytes;
use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::job_change::{CountedList, Field, Gres, MailTypes, NodeRange};
use muster_proto::v1::{JobSpec, MailType, Memory, Resources, Switches, memory};
use muster_slurm::job_options::parse::comma_list;
use muster_slurm::shape;
use muster_slurm::syntax::{gres, hostlist};

use self::Form::{Long, Plain, Short, Text};
use crate::tres;
use crate::value::{INFINITE, NICE_OFFSET, NO_VAL, NO_VAL16, Rejection, Value};

/// Each bit of `mail_type`, with its name in the table `slurm`. Slurm spells the fifth so.
pub const MAIL_BITS: [(&str, i64, MailType); 11] = [
    ("MAIL_JOB_BEGIN", 1, MailType::Begin),
    ("MAIL_JOB_END", 2, MailType::End),
    ("MAIL_JOB_FAIL", 4, MailType::Fail),
    ("MAIL_JOB_REQUEUE", 8, MailType::Requeue),
    ("MAIL_JOB_TIME890", 32, MailType::TimeLimit90),
    ("MAIL_JOB_TIME100", 16, MailType::TimeLimit),
    ("MAIL_JOB_TIME80", 64, MailType::TimeLimit80),
    ("MAIL_JOB_TIME50", 128, MailType::TimeLimit50),
    ("MAIL_JOB_STAGE_OUT", 256, MailType::StageOut),
    ("MAIL_ARRAY_TASKS", 512, MailType::ArrayTasks),
    ("MAIL_INVALID_DEPEND", 1024, MailType::InvalidDepend),
];

/// The bits of `bitflags` that Muster has, in the order of [`flags`].
pub const FLAG_BITS: [(&str, i64); 6] = [
    ("KILL_INV_DEP", 1),
    ("NO_KILL_INV_DEP", 2),
    ("GRES_ENFORCE_BIND", 16),
    ("GRES_DISABLE_BIND", 1 << 19),
    ("SPREAD_JOB", 256),
    ("USE_MIN_NODES", 512),
];

/// A field's type, which decides what it reads as when it is not set.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    /// `NO_VAL16`.
    Short,
    /// `NO_VAL`.
    Long,
    /// 0.
    Plain,
}

type Setter = fn(&mut JobSpec, &Value) -> Result<(), Rejection>;

/// What becomes of a new value. A value that is not set arrives as `Nil`.
#[derive(Clone, Copy)]
pub enum Effect {
    Sets(Setter),
    /// The field is settled together with others, in `job_desc.rs` or `submission.rs`.
    Joint,
    /// Muster ignores the option for users too. The controller's log says so.
    Ignored,
    Unsupported,
}

pub struct FieldRow {
    pub name: &'static str,
    pub form: Form,
    /// Returns `Nil` for a field that is not set.
    get: fn(&JobSpec) -> Value,
    pub effect: Effect,
    /// The change of `scontrol update` that gives a job this field's value.
    pub change: Option<fn(&JobSpec) -> Field>,
}

impl Form {
    pub fn unset(self) -> Value {
        match self {
            Self::Text => Value::Nil,
            Self::Short => Value::Integer(NO_VAL16),
            Self::Long => Value::Integer(NO_VAL),
            Self::Plain => Value::Integer(0),
        }
    }

    /// As in Slurm, a number loses its fraction and the bits that its field has no room for.
    pub fn fit(self, number: f64) -> Value {
        Value::Integer(match self {
            Self::Short => number as i64 & 0xffff,
            Self::Long => number as i64 & INFINITE,
            Self::Text | Self::Plain => number as i64,
        })
    }
}

impl FieldRow {
    pub fn read(&self, spec: &JobSpec) -> Value {
        Some((self.get)(spec)).filter(|value| *value != Value::Nil).unwrap_or(self.form.unset())
    }

    fn updates(self, change: fn(&JobSpec) -> Field) -> Self {
        Self { change: Some(change), ..self }
    }
}

pub fn rows() -> &'static [FieldRow] {
    static ROWS: LazyLock<Vec<FieldRow>> = LazyLock::new(|| {
        [texts, counts, resources, policy, lacking].iter().flat_map(|rows| rows()).collect()
    });
    &ROWS
}

pub fn find(name: &str) -> Option<&'static FieldRow> {
    rows().iter().find(|row| row.name == name)
}

pub fn asked(spec: &JobSpec) -> &Resources {
    static NOTHING: LazyLock<Resources> = LazyLock::new(Resources::default);
    spec.resources.as_ref().unwrap_or_else(|| &NOTHING)
}

pub fn asked_mut(spec: &mut JobSpec) -> &mut Resources {
    spec.resources.get_or_insert_default()
}

fn row(name: &'static str, form: Form, get: fn(&JobSpec) -> Value, set: Setter) -> FieldRow {
    FieldRow { name, form, get, effect: Effect::Sets(set), change: None }
}

fn joint(name: &'static str, form: Form, get: fn(&JobSpec) -> Value) -> FieldRow {
    FieldRow { name, form, get, effect: Effect::Joint, change: None }
}

fn put<T>(field: &mut T, value: T) -> Result<(), Rejection> {
    *field = value;
    Ok(())
}

fn number(number: Option<impl TryInto<i64>>) -> Value {
    number.map_or(Value::Nil, Value::integer)
}

/// A count of 0 is no count.
fn count(value: &Value) -> Option<u32> {
    value.as_integer().and_then(|count| count.try_into().ok()).filter(|count| *count > 0)
}

fn unsupported(name: &str, value: i64) -> Rejection {
    Rejection::Unsupported(format!("job_desc.{name} = {value}"))
}

/// A row for a `String` of `JobSpec`, or of its `Resources`.
macro_rules! text {
    ($name:literal, asked.$field:ident, $change:ident) => {
        row(
            $name,
            Text,
            |spec| Value::text(&asked(spec).$field),
            |spec, new| put(&mut asked_mut(spec).$field, new.string()),
        )
        .updates(|spec| Field::$change(asked(spec).$field.clone()))
    };
    ($name:literal, $field:ident $(, $change:ident)?) => {
        row(
            $name,
            Text,
            |spec| Value::text(&spec.$field),
            |spec, new| put(&mut spec.$field, new.string()),
        )$(.updates(|spec| Field::$change(spec.$field.clone())))?
    };
}

/// A row for a path, which a script sees as an absolute one.
macro_rules! path {
    ($name:literal, $field:ident, $change:ident) => {
        row(
            $name,
            Text,
            |spec| absolute(spec, &spec.$field),
            |spec, new| put(&mut spec.$field, new.bytes()),
        )
        .updates(|spec| Field::$change(spec.$field.clone()))
    };
}

/// A row for an optional count of `Resources`.
macro_rules! count {
    ($name:literal, $form:ident, $field:ident $(, $change:ident)?) => {
        row(
            $name,
            $form,
            |spec| number(asked(spec).$field),
            |spec, new| put(&mut asked_mut(spec).$field, count(new)),
        )$(.updates(|spec| Field::$change(asked(spec).$field.unwrap_or(0))))?
    };
}

fn absolute(spec: &JobSpec, path: &Bytes) -> Value {
    let is_relative = !path.is_empty() && !path.starts_with(b"/") && !spec.work_dir.is_empty();
    if is_relative {
        Value::text([&spec.work_dir[..], b"/", path].concat())
    } else {
        Value::text(path)
    }
}

fn texts() -> Vec<FieldRow> {
    vec![
        text!("account", account, Account),
        text!("admin_comment", admin_comment, AdminComment),
        text!("array_inx", array),
        text!("comment", comment, Comment),
        text!("dependency", dependency),
        text!("exc_nodes", asked.excluded_nodes, ExcludedNodes),
        text!("extra", extra, Extra),
        text!("features", asked.constraint, Constraint),
        text!("mail_user", mail_user, MailUser),
        text!("name", name, Name),
        text!("prefer", asked.preferred, Preferred),
        text!("qos", qos, Qos),
        text!("req_nodes", asked.required_nodes, RequiredNodes),
        text!("reservation", reservation, Reservation),
        text!("wckey", wckey, Wckey),
        path!("std_err", stderr, Stderr),
        path!("std_in", stdin, Stdin),
        path!("std_out", stdout, Stdout),
        row(
            "work_dir",
            Text,
            |spec| Value::text(&spec.work_dir),
            |spec, new| put(&mut spec.work_dir, new.bytes()),
        )
        .updates(|spec| Field::WorkDir(spec.work_dir.clone())),
        row(
            "partition",
            Text,
            |spec| Value::text(spec.partitions.join(",")),
            |spec, new| put(&mut spec.partitions, comma_list(&new.string())),
        )
        .updates(|spec| Field::Partitions(spec.partitions.join(","))),
        row("licenses", Text, licenses, set_licenses)
            .updates(|spec| Field::Licenses(CountedList { counted: spec.licenses.clone() })),
        joint("script", Text, |_| Value::Nil),
    ]
}

fn counts() -> Vec<FieldRow> {
    let nodes = |spec: &JobSpec| {
        Field::Nodes(NodeRange {
            min: asked(spec).min_nodes.unwrap_or(0),
            max: asked(spec).max_nodes,
        })
    };
    vec![
        count!("cores_per_socket", Short, cores_per_socket),
        count!("cpus_per_task", Short, cpus_per_task, CpusPerTask),
        count!("max_nodes", Long, max_nodes).updates(nodes),
        FieldRow {
            get: |spec| number(min_nodes(asked(spec))),
            ..count!("min_nodes", Long, min_nodes).updates(nodes)
        },
        count!("ntasks_per_gpu", Short, tasks_per_gpu),
        count!("ntasks_per_node", Short, tasks_per_node, TasksPerNode),
        count!("ntasks_per_socket", Short, tasks_per_socket),
        count!("num_tasks", Long, tasks, Tasks),
        FieldRow {
            get: |spec| number(asked(spec).min_cpus_per_node.max(asked(spec).cpus_per_task)),
            ..count!("pn_min_cpus", Short, min_cpus_per_node, MinCpusPerNode)
        },
        count!("sockets_per_node", Short, sockets_per_node),
        FieldRow {
            get: |spec| number(shape::threads_per_core(asked(spec))),
            ..count!("threads_per_core", Short, threads_per_core)
        },
        joint("min_cpus", Long, |spec| Value::integer(cpus(asked(spec))))
            .updates(|_| Field::Cpus(0)),
    ]
}

fn resources() -> Vec<FieldRow> {
    vec![
        joint("tres_per_node", Text, |spec| Value::text(tres::format(asked(spec), Per::Node)))
            .updates(|spec| {
                let Resources { gpus, counted, .. } = asked(spec).clone();
                Field::Gres(Gres { gpus, counted })
            }),
        joint("tres_per_job", Text, |spec| Value::text(tres::format(asked(spec), Per::Job))),
        joint("tres_per_task", Text, |spec| Value::text(tres::format(asked(spec), Per::Task))),
        joint("tres_per_socket", Text, |spec| Value::text(tres::format(asked(spec), Per::Socket))),
        row(
            "cpus_per_tres",
            Text,
            |spec| per_gpu(asked(spec).cpus_per_gpu.map(u64::from)),
            |spec, new| {
                let cpus = tres::amount_per_gpu("cpus_per_tres", &new.string())?;
                put(&mut asked_mut(spec).cpus_per_gpu, cpus)
            },
        ),
        row(
            "mem_per_tres",
            Text,
            |spec| per_gpu(mib(spec, memory::Per::Gpu)),
            |spec, new| {
                let mib = tres::amount_per_gpu("mem_per_tres", &new.string())?;
                set_memory(spec, memory::Per::Gpu, mib.map(u64::from))
            },
        ),
        row(
            "pn_min_tmp_disk",
            Long,
            |spec| number(Some(asked(spec).tmp_disk_mib).filter(|mib| *mib > 0)),
            |spec, new| put(&mut asked_mut(spec).tmp_disk_mib, count(new).unwrap_or(0).into()),
        )
        .updates(|spec| Field::TmpDiskMib(asked(spec).tmp_disk_mib)),
        row("shared", Short, shared, set_shared)
            .updates(|spec| Field::Exclusive(asked(spec).exclusive)),
        row(
            "contiguous",
            Short,
            |spec| Value::integer(asked(spec).contiguous),
            |spec, new| put(&mut asked_mut(spec).contiguous, count(new).is_some()),
        )
        .updates(|spec| Field::Contiguous(asked(spec).contiguous)),
        row(
            "req_switch",
            Long,
            |spec| number(asked(spec).switches.map(|it| it.count)),
            |spec, new| {
                let wait_s = asked(spec).switches.and_then(|switches| switches.wait_s);
                put(
                    &mut asked_mut(spec).switches,
                    count(new).map(|count| Switches { count, wait_s }),
                )
            },
        ),
        // This row follows `req_switch`, without which the wait means nothing.
        row(
            "wait4switch",
            Long,
            |spec| number(asked(spec).switches.and_then(|switches| switches.wait_s)),
            |spec, new| {
                if let Some(switches) = &mut asked_mut(spec).switches {
                    switches.wait_s = new.as_integer().map(|seconds| seconds as u32);
                }
                Ok(())
            },
        ),
        row("tres_bind", Text, gpu_bind, set_gpu_bind),
    ]
}

fn policy() -> Vec<FieldRow> {
    vec![
        row(
            "time_limit",
            Long,
            |spec| number(spec.time_limit_minutes),
            |spec, new| {
                // A limit of 0 is no limit.
                let minutes = new.as_integer().map(|_| count(new).unwrap_or(INFINITE as u32));
                put(&mut spec.time_limit_minutes, minutes)
            },
        )
        .updates(|spec| Field::TimeLimitMinutes(spec.time_limit_minutes())),
        row(
            "time_min",
            Long,
            |spec| number(spec.least_minutes),
            |spec, new| put(&mut spec.least_minutes, count(new)),
        )
        .updates(|spec| Field::LeastMinutes(spec.least_minutes())),
        row(
            "begin_time",
            Plain,
            |spec| number(spec.begin_ms.map(|ms| ms / 1000)),
            |spec, new| {
                put(&mut spec.begin_ms, count(new).map(|seconds| i64::from(seconds) * 1000))
            },
        )
        .updates(|spec| Field::BeginMs(spec.begin_ms())),
        row(
            "priority",
            Long,
            |spec| number(spec.hold.then_some(0).or(spec.priority)),
            |spec, new| {
                spec.hold = *new == Value::Integer(0);
                put(
                    &mut spec.priority,
                    count(new).filter(|priority| i64::from(*priority) != INFINITE),
                )
            },
        )
        .updates(|spec| Field::Priority(spec.priority())),
        row(
            "nice",
            Long,
            |spec| number((spec.nice != 0).then_some(NICE_OFFSET + i64::from(spec.nice))),
            |spec, new| {
                put(&mut spec.nice, new.as_integer().map_or(0, |nice| (nice - NICE_OFFSET) as i32))
            },
        )
        .updates(|spec| Field::Nice(spec.nice)),
        row(
            "requeue",
            Short,
            |spec| number(spec.requeue),
            |spec, new| put(&mut spec.requeue, new.as_integer().map(|requeue| requeue > 0)),
        )
        .updates(|spec| Field::Requeue(spec.requeue())),
        row("mail_type", Short, mail_type, set_mail_type)
            .updates(|spec| Field::MailTypes(MailTypes { types: spec.mail_types.clone() })),
        row("bitflags", Plain, bitflags, set_bitflags),
        row("acctg_freq", Text, sample_interval, set_sample_interval),
    ]
}

/// The fields for what Muster does not have.
fn lacking() -> Vec<FieldRow> {
    let ignored = [
        ("cpu_freq_gov", Long),
        ("cpu_freq_max", Long),
        ("cpu_freq_min", Long),
        ("delay_boot", Long),
        ("tres_freq", Text),
    ];
    let unsupported = [
        ("batch_features", Text),
        ("burst_buffer", Text),
        ("clusters", Text),
        ("container", Text),
        ("end_time", Plain),
        ("immediate", Plain),
        ("max_cpus", Long),
        ("mcs_label", Text),
        ("reboot", Short),
        ("selinux_context", Text),
        ("site_factor", Long),
    ];
    let row = |effect| move |(name, form)| FieldRow { effect, ..joint(name, form, |_| Value::Nil) };
    let ignored = ignored.into_iter().map(row(Effect::Ignored));
    ignored.chain(unsupported.into_iter().map(row(Effect::Unsupported))).collect()
}

/// `--nodes`, or else the number of nodes in `--nodelist`.
pub fn min_nodes(asked: &Resources) -> Option<u32> {
    let listed = || Some(hostlist::expand(&asked.required_nodes).ok()?.len() as u32);
    asked.min_nodes.or_else(listed).filter(|count| *count > 0)
}

/// The CPUs that the job's tasks need at least.
pub fn cpus(asked: &Resources) -> u32 {
    let nodes = min_nodes(asked).unwrap_or(1);
    let on_nodes = nodes.saturating_mul(asked.tasks_per_node.unwrap_or(1));
    let tasks = if asked.overcommit { nodes } else { asked.tasks.unwrap_or(on_nodes) };
    tasks.saturating_mul(asked.cpus_per_task.unwrap_or(1))
}

pub fn mib(spec: &JobSpec, per: memory::Per) -> Option<u64> {
    asked(spec).memory.filter(|memory| memory.per() == per).map(|memory| memory.mib)
}

/// A job has one request for memory, so `None` clears only a request of this kind.
pub fn set_memory(spec: &mut JobSpec, per: memory::Per, mib: Option<u64>) -> Result<(), Rejection> {
    let other = asked(spec).memory.filter(|memory| memory.per() != per);
    put(&mut asked_mut(spec).memory, mib.map(|mib| Memory { mib, per: per.into() }).or(other))
}

fn per_gpu(amount: Option<u64>) -> Value {
    amount.map_or(Value::Nil, |amount| Value::text(format!("gres/gpu:{amount}")))
}

fn licenses(spec: &JobSpec) -> Value {
    Value::text(Vec::from_iter(spec.licenses.iter().map(gres::format_counted)).join(","))
}

fn set_licenses(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    const INVALID_LICENSES: Rejection = Rejection::Invalid(2048);
    put(&mut spec.licenses, gres::parse_licenses(&new.string()).or(Err(INVALID_LICENSES))?)
}

fn shared(spec: &JobSpec) -> Value {
    let Resources { exclusive, oversubscribe, exclusive_user, .. } = *asked(spec);
    number([exclusive, oversubscribe, exclusive_user].iter().position(|is_set| *is_set))
}

fn set_shared(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    if let Some(other @ 3..) = new.as_integer() {
        return Err(unsupported("shared", other));
    }
    let asked = asked_mut(spec);
    [asked.exclusive, asked.oversubscribe, asked.exclusive_user] =
        [0, 1, 2].map(|kind| new.as_integer() == Some(kind));
    Ok(())
}

fn gpu_bind(spec: &JobSpec) -> Value {
    let per_task = shape::gpus_per(asked(spec), Per::Task);
    let implied = per_task.map(|gpus| format!("per_task:{}", gpus.count));
    let binding = Some(spec.gpu_bind.clone()).filter(|text| !text.is_empty()).or(implied);
    binding.map_or(Value::Nil, |binding| Value::text(format!("gres/gpu:{binding}")))
}

fn set_gpu_bind(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    let text = new.string();
    let binding = text.split_once("gpu:").map(|(_, binding)| binding);
    let binding = binding.filter(|it| muster_slurm::syntax::binding::parse_gpus(it).is_ok());
    let unknown = || Rejection::Unsupported(format!("job_desc.tres_bind = {text:?}"));
    put(&mut spec.gpu_bind, binding.or(text.is_empty().then_some("")).ok_or_else(unknown)?.into())
}

fn sample_interval(spec: &JobSpec) -> Value {
    match spec.sample_interval_s {
        0 => Value::Nil,
        seconds => Value::text(format!("task={seconds}")),
    }
}

/// As for `--acctg-freq`, the kinds other than `task` are for profiling, which nodes do not do.
fn set_sample_interval(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    let entries = comma_list(&new.string());
    let seconds = entries.iter().find_map(|it| it.trim_start_matches("task=").parse().ok());
    put(&mut spec.sample_interval_s, seconds.unwrap_or(0))
}

fn mail_type(spec: &JobSpec) -> Value {
    let wanted = MAIL_BITS.iter().filter(|(.., kind)| spec.mail_types().any(|it| it == *kind));
    Value::Integer(wanted.map(|(_, bit, _)| bit).sum())
}

fn set_mail_type(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    let wanted = MAIL_BITS.iter().filter(|(_, bit, _)| new.as_integer().unwrap_or(0) & bit != 0);
    spec.mail_types = wanted.map(|&(.., kind)| kind.into()).collect();
    spec.mail_types.sort_unstable();
    Ok(())
}

fn flags(spec: &JobSpec) -> [bool; FLAG_BITS.len()] {
    let kills = spec.kill_on_invalid_dependency;
    let Resources { near_gpus, spread, prefers_min_nodes, .. } = *asked(spec);
    let [kills, spares] = [true, false].map(|it| kills == Some(it));
    let [binds, unbinds] = [true, false].map(|it| near_gpus == Some(it));
    [kills, spares, binds, unbinds, spread, prefers_min_nodes]
}

fn bitflags(spec: &JobSpec) -> Value {
    let set = FLAG_BITS.iter().zip(flags(spec)).filter(|(_, is_set)| *is_set);
    Value::Integer(set.map(|((_, bit), _)| bit).sum())
}

fn set_bitflags(spec: &mut JobSpec, new: &Value) -> Result<(), Rejection> {
    let bits = new.as_integer().unwrap_or(0);
    if FLAG_BITS.iter().fold(bits, |rest, (_, bit)| rest & !bit) != 0 {
        return Err(unsupported("bitflags", bits));
    }
    let [kills, spares, binds, unbinds, spread, fewest] = FLAG_BITS.map(|(_, bit)| bits & bit != 0);
    spec.kill_on_invalid_dependency = (kills || spares).then_some(kills);
    let asked = asked_mut(spec);
    asked.near_gpus = (binds || unbinds).then_some(binds);
    (asked.spread, asked.prefers_min_nodes) = (spread, fewest);
    Ok(())
}
