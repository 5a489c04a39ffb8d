//! `job/submit` and `job/allocate`. A job's description becomes options of `sbatch`, so both check it alike.

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::Path;

use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{Environment, JobSpec, Payload, Submitted, reply};
use serde_json::Value as Json;

use super::fields::{self, FieldForm, JOB, words};
use super::{RestCall, RestError};
use crate::json::record;
use crate::sbatch::script::{BatchScript, ScriptOrigin};
use crate::{job, sbatch};

const DEFAULT_NAME: &str = "allocation";
const UMASK: u32 = 0o022;

/// The fields that count for GPUs only, and their options.
const OF_GPUS: [(&str, &str); 4] = [
    ("tres_per_job", "--gpus="),
    ("tres_per_socket", "--gpus-per-socket="),
    ("cpus_per_tres", "--cpus-per-gpu="),
    ("memory_per_tres", "--mem-per-gpu="),
];

fn options(description: &Json) -> Result<Vec<String>, RestError> {
    let text = |key: &str| {
        let field = JOB.iter().find(|field| field.key == key).expect("the key is in the table");
        field.text(description).map(|text| text.filter(|text| !text.is_empty()))
    };
    let mut options = Vec::new();
    for field in JOB {
        let Some(value) = text(field.key)? else { continue };
        match (field.form, field.option) {
            (FieldForm::Switch(..), _) => options.push(value),
            (FieldForm::Words(spellings), "") if ["flags", "shared"].contains(&field.key) => {
                for word in value.split(',') {
                    let is_known = spellings.iter().any(|(_, option)| *option == word);
                    let unknown =
                        || RestError::invalid(format!("{} cannot have {word}", field.key));
                    options.push(is_known.then(|| word.into()).ok_or_else(unknown)?);
                }
            }
            (_, "") => {}
            (_, option) => options.push(format!("{option}{value}")),
        }
    }
    for (key, option) in OF_GPUS {
        if let Some(value) = text(key)? {
            let only_gpus = || RestError::invalid(format!("{key} takes only gres/gpu"));
            options.push(format!("{option}{}", value.strip_prefix("gpu:").ok_or_else(only_gpus)?));
        }
    }
    match (text("minimum_nodes")?, text("maximum_nodes")?) {
        (Some(least), None) => options.push(format!("--nodes={least}")),
        (least, Some(most)) => {
            options.push(format!("--nodes={}-{most}", least.as_deref().unwrap_or("1")))
        }
        (None, None) => {}
    }
    // A job has the CPUs of its tasks, so a bare number of CPUs asks for as many tasks as make it up.
    if let (Some(cpus), None) = (
        description["minimum_cpus"].as_u64().filter(|cpus| *cpus > 1),
        text("tasks")?.or(text("tasks_per_node")?),
    ) {
        options.push(format!(
            "--ntasks={}",
            cpus.div_ceil(description["cpus_per_task"].as_u64().unwrap_or(1).max(1))
        ));
    }
    if let Some(signal) = text("kill_warning_signal")? {
        let flags = text("kill_warning_flags")?.map(|flags| flags.replace(',', "") + ":");
        let delay = text("kill_warning_delay")?.map(|delay| format!("@{delay}"));
        options.push(format!(
            "--signal={}{signal}{}",
            flags.unwrap_or_default(),
            delay.unwrap_or_default()
        ));
    }
    Ok(options)
}

/// The description of each component. There is at least one.
fn descriptions(body: &Json) -> Result<&[Json], RestError> {
    match (&body["job"], &body["jobs"], &body["hetjob"]) {
        (job @ Json::Object(_), ..) => Ok(std::slice::from_ref(job)),
        (_, Json::Array(jobs), _) | (_, _, Json::Array(jobs)) if !jobs.is_empty() => {
            job::check_component_count(jobs.len())?;
            Ok(jobs)
        }
        _ => Err(RestError::invalid("the body needs a job, or jobs")),
    }
}

fn specs(call: &mut RestCall, descriptions: &[Json]) -> Result<Vec<JobSpec>, RestError> {
    let warnings = RefCell::new(Vec::new());
    let mut specs = Vec::new();
    for description in descriptions {
        let directory = [description, &descriptions[0]]
            .into_iter()
            .find_map(|it| it["current_working_directory"].as_str());
        let directory = directory.map(Path::new).filter(|path| path.is_absolute());
        let directory = directory.ok_or_else(|| {
            RestError::invalid("current_working_directory must be an absolute path")
        })?;
        let options = Vec::from_iter(options(description)?.into_iter().map(OsString::from));
        let spec = sbatch::spec(&options, DEFAULT_NAME, directory, |line| {
            warnings.borrow_mut().push(line)
        })?;
        let admin_comment = words(&description["admin_comment"]).concat();
        specs.push(JobSpec { admin_comment, ..spec });
        let unknown = fields::unknown(description, |key| JOB.iter().any(|field| field.key == key));
        warnings.borrow_mut().extend(
            unknown.iter().map(|key| format!("Ignoring the field {key}, which is not supported")),
        );
    }
    warnings.take().into_iter().for_each(|line| call.warn(line));
    Ok(specs)
}

fn send(call: &mut RestCall, specs: Vec<JobSpec>, payload: Payload) -> Result<Json, RestError> {
    let reply::Result::Submitted(Submitted { job, blocked_by, filter_message, .. }) =
        call.execute(Action::Submit(job::submission(specs, payload, false)))?
    else {
        return Err(muster_client::Error::UnexpectedReply.into());
    };
    if !blocked_by.is_empty() {
        call.warn(format!("the job can never start as it stands ({blocked_by})"));
    }
    Ok(record!("job_id" => job, "job_submit_user_msg" => filter_message.trim_end()))
}

/// As in slurmrestd, the script's `#SBATCH` lines are not read.
pub fn batch(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let descriptions = descriptions(&body)?;
    let first = &descriptions[0];
    let script = body["script"].as_str().or(first["script"].as_str()).unwrap_or_default();
    let script = BatchScript::read(ScriptOrigin::Stdin, script.as_bytes())?.text.into();
    let variables = match &first["environment"] {
        Json::Object(map) => Vec::from_iter(
            map.iter().map(|(name, value)| format!("{name}={}", words(value).concat())),
        ),
        list => words(list),
    };
    if variables.is_empty() || variables.iter().any(|it| !it.contains('=') || it.contains('\0')) {
        return Err(RestError::invalid(
            "environment must list at least one NAME=VALUE, and nothing else",
        ));
    }
    let variables = variables.into_iter().map(Into::into).collect();
    let environment = Some(Environment { variables, umask: UMASK, ..Environment::default() });
    let arguments = Vec::from_iter(words(&first["argv"]).into_iter().skip(1).map(OsString::from));
    let invocation = Some(job::invocation(&arguments, &[])?);
    let specs = specs(call, descriptions)?;
    let mut answer = send(call, specs, Payload { script, environment, invocation })?;
    answer["step_id"] = "batch".into();
    call.document(answer)
}

/// The job is like one of `salloc --no-shell`.
pub fn allocate(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let mut specs = specs(call, descriptions(&body)?)?;
    specs[0].set_kind(Kind::Unattended);
    let answer = send(call, specs, Payload::default())?;
    call.document(answer)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_description_becomes_options() {
        let description = json!({
            "time_limit": {"set": true, "number": 90}, "memory_per_node": {"set": false, "number": 0},
            "tres_per_job": "gres/gpu:a100=2", "minimum_nodes": 2, "requeue": false, "hold": false,
            "shared": ["none"], "kill_warning_signal": "USR1", "kill_warning_flags": ["BATCH_JOB"],
            "kill_warning_delay": 30, "name": "--wrap", "begin_time": 1800000000,
        });
        let expected = "--begin=uts1800000000 --job-name=--wrap --no-requeue --exclusive --time=90 --gpus=a100:2 --nodes=2 --signal=B:USR1@30";
        assert_eq!(options(&description).unwrap().join(" "), expected);
    }

    #[test]
    fn a_description_names_no_file_and_no_other_option() {
        for description in [
            json!({"required_nodes": ["/etc/hosts"]}),
            json!({"flags": ["--nodefile=hosts"]}),
            json!({"tasks": [1]}),
        ] {
            assert_eq!(options(&description).unwrap_err().status, 400);
        }
    }

    #[test]
    fn each_option_of_the_table_is_one_of_sbatch() {
        let command = sbatch::command();
        for option in JOB
            .iter()
            .map(|field| field.option)
            .chain(OF_GPUS.map(|it| it.1))
            .filter(|it| !it.is_empty())
        {
            assert!(
                command.options.iter().any(|it| it.long == option.trim_matches(['-', '='])),
                "{option}"
            );
        }
    }
}
