//! The fields of request bodies, and the option or `KEY=VALUE` setting that each stands for.

use muster_slurm::syntax::mail;
use serde_json::Value as Json;

use self::FieldForm::{Gres, Hosts, Moment, Number, Switch, Text, Translated, Tres, Words};
use super::RestError;
use crate::json::directory::QOS_FLAGS;
use crate::json::queue::MAIL_TYPES;
use crate::sacctmgr::api::flag_name;

/// How a field's value becomes text.
#[derive(Clone, Copy)]
pub enum FieldForm {
    Text,
    /// A number, or `{set, infinite, number}`. Infinity becomes -1.
    Number,
    /// Seconds since 1970, as a `Number`.
    Moment,
    /// The text for true, and the text for false.
    Switch(&'static str, &'static str),
    /// A list of names, some of which the commands spell otherwise.
    Words(&'static [(&'static str, &'static str)]),
    /// As `Words`, with a function that gives the commands' spelling of the schema's names.
    Translated(fn(&str) -> Option<String>),
    /// A list of nodes. A command would take a path here for a file to read.
    Hosts,
    /// Such as `gres/gpu:a100:2`, which loses its prefixes.
    Gres,
    /// A list of `{type, name, count}`.
    Tres,
}

pub struct BodyField {
    /// Dots lead into nested objects.
    pub key: &'static str,
    pub form: FieldForm,
    /// The start of the `sbatch` option, or empty if the text is the whole option.
    pub option: &'static str,
    /// The key of `scontrol update` or `sacctmgr`, or empty if the field cannot be changed.
    pub setting: &'static str,
}

const fn job(
    key: &'static str,
    form: FieldForm,
    option: &'static str,
    setting: &'static str,
) -> BodyField {
    BodyField { key, form, option, setting }
}

const fn field(key: &'static str, form: FieldForm, setting: &'static str) -> BodyField {
    job(key, form, "", setting)
}

/// `submit` and `jobs::update` read a field that has no option or no setting here themselves.
#[rustfmt::skip]
pub static JOB: &[BodyField] = &[
    job("account", Text, "--account=", "Account"),
    job("account_gather_frequency", Text, "--acctg-freq=", ""),
    job("admin_comment", Text, "", "AdminComment"),
    job("argv", Words(&[]), "", ""),
    job("array", Text, "--array=", ""),
    job("batch_features", Text, "--batch=", ""),
    job("begin_time", Moment, "--begin=", "StartTime"),
    job("burst_buffer", Text, "--bb=", ""),
    job("comment", Text, "--comment=", "Comment"),
    job("constraints", Text, "--constraint=", "Features"),
    job("container", Text, "--container=", ""),
    job("contiguous", Switch("--contiguous", ""), "", "Contiguous"),
    job("core_specification", Number, "--core-spec=", ""),
    job("cpus_per_task", Number, "--cpus-per-task=", "CPUsPerTask"),
    job("cpus_per_tres", Gres, "", ""),
    job("current_working_directory", Text, "", "WorkDir"),
    job("deadline", Moment, "--deadline=", "Deadline"),
    job("dependency", Text, "--dependency=", "Dependency"),
    job("distribution", Text, "--distribution=", ""),
    job("environment", Words(&[]), "", ""),
    job("excluded_nodes", Hosts, "--exclude=", "ExcNodeList"),
    job("extra", Text, "--extra=", "Extra"),
    job("flags", Words(FLAGS), "", ""),
    job("hold", Switch("--hold", ""), "", ""),
    job("kill_on_node_fail", Switch("", "--no-kill"), "", ""),
    job("kill_warning_delay", Number, "", ""),
    job("kill_warning_flags", Words(&[("BATCH_JOB", "B"), ("RESERVATION_JOB", "R")]), "", ""),
    job("kill_warning_signal", Text, "", ""),
    job("licenses", Text, "--licenses=", "Licenses"),
    job("mail_type", Translated(mail_type), "--mail-type=", "MailType"),
    job("mail_user", Text, "--mail-user=", "MailUser"),
    job("maximum_nodes", Number, "", ""),
    job("mcs_label", Text, "--mcs-label=", ""),
    job("memory_per_cpu", Number, "--mem-per-cpu=", "MinMemoryCPU"),
    job("memory_per_node", Number, "--mem=", "MinMemoryNode"),
    job("memory_per_tres", Gres, "", ""),
    job("minimum_cpus", Number, "", "NumCPUs"),
    job("minimum_cpus_per_node", Number, "--mincpus=", "MinCPUsNode"),
    job("minimum_nodes", Number, "", "NumNodes"),
    job("name", Text, "--job-name=", "JobName"),
    job("network", Text, "--network=", ""),
    job("nice", Number, "--nice=", "Nice"),
    job("nodes", Text, "--nodes=", "NumNodes"),
    job("ntasks_per_tres", Number, "--ntasks-per-gpu=", ""),
    job("oom_kill_step", Number, "--oom-kill-step=", ""),
    job("open_mode", Words(&[("APPEND", "append"), ("TRUNCATE", "truncate")]), "--open-mode=", ""),
    job("overcommit", Switch("--overcommit", ""), "", ""),
    job("partition", Text, "--partition=", "Partition"),
    job("prefer", Text, "--prefer=", "Prefer"),
    job("priority", Number, "--priority=", "Priority"),
    job("qos", Text, "--qos=", "QOS"),
    job("reboot", Switch("--reboot", ""), "", ""),
    job("requeue", Switch("--requeue", "--no-requeue"), "", "Requeue"),
    job("required_nodes", Hosts, "--nodelist=", "ReqNodeList"),
    job("required_switches", Number, "--switches=", ""),
    job("reservation", Text, "--reservation=", "ReservationName"),
    job("script", Text, "", ""),
    job("segment_size", Number, "--segment=", ""),
    job("shared", Words(SHARING), "", ""),
    job("sockets_per_node", Number, "--sockets-per-node=", ""),
    job("standard_error", Text, "--error=", "StdErr"),
    job("standard_input", Text, "--input=", "StdIn"),
    job("standard_output", Text, "--output=", "StdOut"),
    job("tasks", Number, "--ntasks=", "NumTasks"),
    job("tasks_per_core", Number, "--ntasks-per-core=", ""),
    job("tasks_per_node", Number, "--ntasks-per-node=", "TasksPerNode"),
    job("tasks_per_socket", Number, "--ntasks-per-socket=", ""),
    job("temporary_disk_per_node", Number, "--tmp=", "MinTmpDiskNode"),
    job("thread_specification", Number, "--thread-spec=", ""),
    job("threads_per_core", Number, "--threads-per-core=", ""),
    job("time_limit", Number, "--time=", "TimeLimit"),
    job("time_minimum", Number, "--time-min=", "TimeMin"),
    job("tres_bind", Text, "--tres-bind=", ""),
    job("tres_per_job", Gres, "", ""),
    job("tres_per_node", Gres, "--gres=", "Gres"),
    job("tres_per_socket", Gres, "", ""),
    job("tres_per_task", Text, "--tres-per-task=", ""),
    job("wckey", Text, "--wckey=", "WCKey"),
];

const FLAGS: &[(&str, &str)] = &[
    ("KILL_INVALID_DEPENDENCY", "--kill-on-invalid-dep=yes"),
    ("NO_KILL_INVALID_DEPENDENCY", "--kill-on-invalid-dep=no"),
    ("GRES_BINDING_ENFORCED", "--gres-flags=enforce-binding"),
    ("GRES_BINDING_DISABLED", "--gres-flags=disable-binding"),
    ("SPREAD_JOB", "--spread-job"),
    ("PREFER_MINIMUM_NODE_COUNT", "--use-min-nodes"),
];
const SHARING: &[(&str, &str)] = &[
    ("none", "--exclusive"),
    ("oversubscribe", "--oversubscribe"),
    ("user", "--exclusive=user"),
    ("mcs", "--exclusive=mcs"),
    ("topo", "--exclusive=topo"),
];

fn mail_type(word: &str) -> Option<String> {
    let (kind, _) = MAIL_TYPES.iter().find(|(_, name)| name.eq_ignore_ascii_case(word))?;
    Some(mail::format([*kind].into_iter()))
}

pub static NODE: &[BodyField] = &[
    field("name", Hosts, "NodeName"),
    field("state", Words(&[]), "State"),
    field("reason", Text, "Reason"),
    field("resume_after", Number, "ResumeAfter"),
    field("comment", Text, "Comment"),
    field("extra", Text, "Extra"),
    field("features", Words(&[]), "AvailableFeatures"),
    field("features_act", Words(&[]), "ActiveFeatures"),
    field("gres", Text, "Gres"),
    field("weight", Number, "Weight"),
];

pub static ACCOUNT: &[BodyField] =
    &[field("description", Text, "Description"), field("organization", Text, "Organization")];

pub static USER: &[BodyField] = &[
    field("administrator_level", Words(&[]), "AdminLevel"),
    field("default.account", Text, "DefaultAccount"),
    field("default.wckey", Text, "DefaultWCKey"),
    field("adminlevel", Words(&[]), "AdminLevel"),
    field("defaultaccount", Text, "DefaultAccount"),
    field("defaultwckey", Text, "DefaultWCKey"),
];

pub static ASSOCIATION: &[BodyField] = &[
    field("comment", Text, "Comment"),
    field("default.qos", Text, "DefaultQOS"),
    field("max.jobs.accruing", Number, "MaxJobsAccrue"),
    field("max.jobs.active", Number, "MaxJobs"),
    field("max.jobs.per.accruing", Number, "GrpJobsAccrue"),
    field("max.jobs.per.count", Number, "GrpJobs"),
    field("max.jobs.per.submitted", Number, "GrpSubmitJobs"),
    field("max.jobs.per.wall_clock", Number, "MaxWall"),
    field("max.jobs.total", Number, "MaxSubmitJobs"),
    field("max.per.account.wall_clock", Number, "GrpWall"),
    field("max.tres.group.active", Tres, "GrpTRESRunMins"),
    field("max.tres.group.minutes", Tres, "GrpTRESMins"),
    field("max.tres.minutes.per.job", Tres, "MaxTRESMins"),
    field("max.tres.per.job", Tres, "MaxTRES"),
    field("max.tres.per.node", Tres, "MaxTRESPerNode"),
    field("max.tres.total", Tres, "GrpTRES"),
    field("parent_account", Text, "Parent"),
    field("priority", Number, "Priority"),
    field("qos", Words(&[]), "QOS"),
    field("shares_raw", Number, "Fairshare"),
];

pub static QOS: &[BodyField] = &[
    field("description", Text, "Description"),
    field("flags", Translated(qos_flag), "Flags"),
    field("limits.factor", Number, "LimitFactor"),
    field("limits.grace_time", Number, "GraceTime"),
    field("limits.max.accruing.per.account", Number, "MaxJobsAccruePA"),
    field("limits.max.accruing.per.user", Number, "MaxJobsAccruePU"),
    field("limits.max.active_jobs.accruing", Number, "GrpJobsAccrue"),
    field("limits.max.active_jobs.count", Number, "GrpJobs"),
    field("limits.max.jobs.active_jobs.per.account", Number, "MaxJobsPA"),
    field("limits.max.jobs.active_jobs.per.user", Number, "MaxJobsPU"),
    field("limits.max.jobs.count", Number, "GrpSubmitJobs"),
    field("limits.max.jobs.per.account", Number, "MaxSubmitPA"),
    field("limits.max.jobs.per.user", Number, "MaxSubmitPU"),
    field("limits.max.tres.minutes.per.account", Tres, "MaxTRESRunMinsPA"),
    field("limits.max.tres.minutes.per.job", Tres, "MaxTRESMins"),
    field("limits.max.tres.minutes.per.qos", Tres, "GrpTRESRunMins"),
    field("limits.max.tres.minutes.per.user", Tres, "MaxTRESRunMinsPU"),
    field("limits.max.tres.minutes.total", Tres, "GrpTRESMins"),
    field("limits.max.tres.per.account", Tres, "MaxTRESPA"),
    field("limits.max.tres.per.job", Tres, "MaxTRES"),
    field("limits.max.tres.per.node", Tres, "MaxTRESPerNode"),
    field("limits.max.tres.per.user", Tres, "MaxTRESPU"),
    field("limits.max.tres.total", Tres, "GrpTRES"),
    field("limits.max.wall_clock.per.job", Number, "MaxWall"),
    field("limits.max.wall_clock.per.qos", Number, "GrpWall"),
    field("limits.min.tres.per.job", Tres, "MinTRES"),
    field("preempt.exempt_time", Number, "PreemptExemptTime"),
    field("preempt.list", Words(&[]), "Preempt"),
    field("preempt.mode", Words(&[("DISABLED", "cluster")]), "PreemptMode"),
    field("priority", Number, "Priority"),
    field("usage_factor", Number, "UsageFactor"),
];

fn qos_flag(word: &str) -> Option<String> {
    let (flag, _) = QOS_FLAGS.iter().find(|(_, name)| name.eq_ignore_ascii_case(word))?;
    Some(flag_name(*flag).into())
}

/// The texts of a list, or of a single value.
pub fn words(value: &Json) -> Vec<String> {
    match value {
        Json::Null => Vec::new(),
        Json::String(text) => vec![text.clone()],
        Json::Array(items) => items.iter().flat_map(words).collect(),
        other => vec![other.to_string()],
    }
}

impl FieldForm {
    /// The form of a value whose field is named as its setting is.
    pub fn of(value: &Json) -> Self {
        match value {
            Json::Array(items) if items.iter().any(Json::is_object) => Tres,
            Json::Array(_) => Words(&[]),
            Json::String(_) => Text,
            _ => Number,
        }
    }

    /// Gives `None` for a value that is unset.
    pub fn text(self, key: &str, value: &Json) -> Result<Option<String>, RestError> {
        let invalid = || RestError::invalid(format!("{key} cannot be {:.80}", value.to_string()));
        Ok(Some(match (self, value) {
            (_, Json::Null) => return Ok(None),
            (Number | Moment, Json::Object(_)) if value["infinite"] == true => "-1".into(),
            (Number | Moment, Json::Object(_)) if value["set"] == false => return Ok(None),
            (Number | Moment, Json::Object(_)) => return self.text(key, &value["number"]),
            (Moment, Json::Number(_)) => match value.as_i64().ok_or_else(invalid)? {
                0 => return Ok(None),
                second => format!("uts{second}"),
            },
            (Switch(yes, no), Json::Bool(is_on)) => if *is_on { yes } else { no }.into(),
            (Text | Number | Moment, Json::String(_) | Json::Number(_)) => words(value).concat(),
            (Gres, Json::String(list)) => {
                list.replace("gres/", "").replace("gres:", "").replace('=', ":")
            }
            (Hosts, _) => {
                Some(words(value).join(",")).filter(|it| !it.contains('/')).ok_or_else(invalid)?
            }
            (Words(spellings), Json::Array(_) | Json::String(_)) => {
                let spelled = |word: String| {
                    spellings
                        .iter()
                        .find(|it| it.0.eq_ignore_ascii_case(&word))
                        .map_or(word, |it| it.1.into())
                };
                Vec::from_iter(words(value).into_iter().map(spelled)).join(",")
            }
            (Translated(spell), Json::Array(_) | Json::String(_)) => {
                let spelled = words(value).into_iter().map(|word| spell(&word).unwrap_or(word));
                Vec::from_iter(spelled).join(",")
            }
            (Tres, Json::Array(amounts)) => {
                let amount = |it: &Json| {
                    let name = it["name"]
                        .as_str()
                        .filter(|name| !name.is_empty())
                        .map(|name| format!("/{name}"));
                    Some(format!(
                        "{}{}={}",
                        it["type"].as_str()?,
                        name.unwrap_or_default(),
                        it["count"].as_i64()?
                    ))
                };
                amounts
                    .iter()
                    .map(amount)
                    .collect::<Option<Vec<_>>>()
                    .ok_or_else(invalid)?
                    .join(",")
            }
            _ => return Err(invalid()),
        }))
    }
}

impl BodyField {
    pub fn value<'a>(&self, record: &'a Json) -> &'a Json {
        self.key.split('.').fold(record, |outer, key| &outer[key])
    }

    pub fn text(&self, record: &Json) -> Result<Option<String>, RestError> {
        self.form.text(self.key, self.value(record))
    }
}

/// `KEY=VALUE` for each field that `record` sets.
pub fn settings(fields: &[BodyField], record: &Json) -> Result<Vec<String>, RestError> {
    let mut all = Vec::new();
    for field in fields.iter().filter(|field| !field.setting.is_empty()) {
        let text = match (field.text(record)?, field.value(record)) {
            (_, Json::Bool(is_on)) => Some(u8::from(*is_on).to_string()),
            // The schema has seconds here, and `sacctmgr` takes a bare number for minutes.
            (Some(seconds), _) if field.setting == "PreemptExemptTime" && seconds != "-1" => {
                Some(format!("0:0:{seconds}"))
            }
            (Some(minutes), _) if field.setting == "TimeLimit" && minutes == "-1" => {
                Some("UNLIMITED".into())
            }
            // A user's association has no parent.
            (text, _) => text.filter(|text| !(text.is_empty() && field.setting == "Parent")),
        };
        all.extend(text.map(|text| format!("{}={text}", field.setting)));
    }
    Ok(all)
}

/// The keys of `record` that hold something, and for which `is_known` is false.
pub fn unknown(record: &Json, is_known: impl Fn(&str) -> bool) -> Vec<String> {
    let is_empty = |value: &Json| {
        value == false
            || value["set"] == false
            || words(value).iter().all(|it| it.is_empty() || it == "0")
    };
    let given = record
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, value)| !is_known(key) && !is_empty(value));
    given.map(|(key, _)| key.clone()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_schemas_names_become_those_of_the_commands() {
        let qos = json!({"flags": ["DENY_LIMIT", "override_partition_qos", "NoDecay"]});
        assert_eq!(settings(QOS, &qos).unwrap(), ["Flags=DenyOnLimit,OverPartQOS,NoDecay"]);
        let job = json!({"mail_type": ["TIME=90%", "INVALID_DEPENDENCY", "END", "ALL"]});
        assert_eq!(settings(JOB, &job).unwrap(), ["MailType=TIME_LIMIT_90,INVALID_DEPEND,END,ALL"]);
    }
}
