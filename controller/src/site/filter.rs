//! Puts each submission and update of a job to the site's filters, which may amend or refuse it:
//! first to the `SubmitFilter`, which this file runs, and then to `job_submit.lua`.

use std::time::Duration;

use muster_core::decide;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{
    Amendment, JobChange, JobSpec, LuaUpdate, PartitionConfig, Payload, Refusal, Submit,
    UpdateJobs, User,
};
use muster_slurm::limits::COMPONENTS;
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::Uid;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::defaults;
use super::fields::{self, JsonObject};
use super::filter_report::{self, FilterReport, user_lines};
use crate::controller::Controller;
use crate::platform::{Platform, ProgramCall};

/// The version of the JSON request. It rises only if a field changes its meaning or is removed.
const VERSION: u32 = 1;
const OUTPUT_BYTES: u64 = 64 << 10;
/// `--test-only` sends no script, and `job_submit.lua` takes a job without one for an interactive one.
const TRIAL_SCRIPT: &str = "#!/bin/sh\n";

/// What the submit filter prints. serde puts this type's name in the errors that users see.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Response {
    refuse: Option<String>,
    message: Option<String>,
    #[serde(default)]
    set: JsonObject,
}

/// Whether the job will be queued, or is only tried for `--test-only`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FilterPurpose {
    Command,
    Trial,
}

impl<P: Platform> Controller<P> {
    pub(crate) async fn filter(
        &self,
        user: &User,
        action: &mut Action,
    ) -> Result<FilterReport, Refusal> {
        self.run_filters(user, action, FilterPurpose::Command).await
    }

    /// Filters a job for `--test-only`, and returns the lines for the user. Such a job has no script,
    /// and its amendments are not logged.
    pub(crate) async fn filter_trial(
        &self,
        user: &User,
        job: &mut JobSpec,
    ) -> Result<String, Refusal> {
        let script = if job.kind() == Kind::Batch { TRIAL_SCRIPT } else { "" };
        let payload = Some(Payload { script: script.into(), ..Payload::default() });
        let submit = Submit { spec: Some(std::mem::take(job)), payload, ..Submit::default() };
        // The boxes keep every query's future small.
        let mut action = Box::new(Action::Submit(submit));
        let report = Box::pin(self.run_filters(user, &mut action, FilterPurpose::Trial)).await?;
        if let Action::Submit(submit) = *action {
            *job = submit.spec.unwrap_or_default();
        }
        // A trial is decided with the user's own rights, so what the script granted is left out.
        if report.verdicts.grants_priority {
            (job.nice, job.priority) = (job.nice.max(0), None);
        }
        if report.verdicts.grants_admin_comment {
            job.admin_comment.clear();
        }
        Ok(report.verdicts.message)
    }

    /// A refusal begins with whatever the filters said before it.
    async fn run_filters(
        &self,
        user: &User,
        action: &mut Action,
        purpose: FilterPurpose,
    ) -> Result<FilterReport, Refusal> {
        let mut report = FilterReport::default();
        let (has_program, has_lua) = self.filters();
        if !has_lua {
            // Processes may be left from a configuration that had a script.
            self.lua.end_idle();
        }
        // The boxes keep every command's future small where there is no filter.
        let filtered = async {
            if has_program {
                Box::pin(self.filter_by_program(user, action, purpose, &mut report)).await?;
            }
            if has_lua {
                Box::pin(self.filter_by_lua(user, action, &mut report)).await?;
            }
            Ok::<_, Refusal>(())
        };
        match filtered.await {
            Ok(()) => Ok(report),
            Err(refusal) => {
                Err(Refusal { detail: report.verdicts.message + &refusal.detail, ..refusal })
            }
        }
    }

    /// Whether there is a `SubmitFilter`, and whether there is a `job_submit.lua`.
    fn filters(&self) -> (bool, bool) {
        let state = self.replica.state();
        (!state.config().submit_filter.is_empty(), state.config().lua_filter.is_some())
    }

    async fn filter_by_lua(
        &self,
        user: &User,
        action: &mut Action,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        let mut request = LuaUpdate::default();
        let page = match action {
            Action::Submit(submit) => return self.lua_submit(user, submit, report).await,
            Action::UpdateJobs(update) => {
                request.changes.clone_from(&update.changes);
                (&update.filter, update.after)
            }
            Action::SetHold(hold) => {
                request.set_hold(hold.hold());
                (&hold.filter, hold.after)
            }
            _ => return Ok(()),
        };
        self.lua_modify(user, page, request, report).await
    }

    async fn filter_by_program(
        &self,
        user: &User,
        action: &mut Action,
        purpose: FilterPurpose,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        match action {
            Action::Submit(submit) => {
                let script = submit.payload.as_ref().map(|payload| &payload.script[..]);
                let script =
                    (purpose == FilterPurpose::Command).then(|| script.unwrap_or_default());
                for job in submit.spec.iter_mut().chain(&mut submit.components).take(COMPONENTS) {
                    self.filter_job(user, job, script, report).await?;
                }
                Ok(())
            }
            Action::UpdateJobs(update) => self.filter_update(user, update, report).await,
            _ => Ok(()),
        }
    }

    async fn filter_job(
        &self,
        user: &User,
        job: &mut JobSpec,
        script: Option<&[u8]>,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        let before = fields::of_job(job);
        let request = json!({
            "action": "submit",
            "test_only": script.is_none(),
            "job": before,
            "script": fields::text(script.unwrap_or_default()),
        });
        for (name, value) in self.ask(user, request, report).await? {
            // A field that the filter returns unchanged is left alone, so that it keeps its exact
            // bytes.
            if before.get(&name) != Some(&value) {
                decide::change(job, fields::change(&name, &value).map_err(failure)?);
            }
        }
        report.amendments.extend(amendments(&before, &fields::of_job(job)));
        Ok(())
    }

    async fn filter_update(
        &self,
        user: &User,
        update: &mut UpdateJobs,
        report: &mut FilterReport,
    ) -> Result<(), Refusal> {
        let describe = |update: &UpdateJobs| -> JsonObject {
            update
                .changes
                .iter()
                .filter_map(|change| fields::of_change(change.field.as_ref()?))
                .collect()
        };
        let before = describe(update);
        let picked = update.filter.clone().unwrap_or_default();
        let tasks = picked.tasks.iter().map(|tasks| {
            let indexes = TaskSet::from_ranges(&tasks.ranges).unwrap_or_default();
            format!("{}_[{}]", tasks.array, array::format(&indexes))
        });
        let ids = Vec::from_iter(picked.ids.iter().map(u64::to_string).chain(tasks));
        let request =
            json!({"action": "update", "job": before, "job_ids": ids, "job_names": picked.names});
        for (name, value) in self.ask(user, request, report).await? {
            if before.get(&name) != Some(&value) {
                // Changes are made in order, so the filter's changes override the user's.
                let field = Some(fields::change(&name, &value).map_err(failure)?);
                update.changes.push(JobChange { field });
            }
        }
        report.amendments.extend(amendments(&before, &describe(update)));
        Ok(())
    }

    /// Runs a filter once there is room for one more, in all and for this user.
    pub(super) async fn in_filter_turn<T>(
        &self,
        user: &User,
        filter: impl Future<Output = T>,
    ) -> Result<T, Refusal> {
        let run = async {
            let _turn = self.filter_turns.acquire().await;
            filter.await
        };
        Ok(self.filter_users.admit(Uid(user.uid))?.serve(run).await)
    }

    /// Runs the program, and returns the fields that it sets.
    async fn ask(
        &self,
        user: &User,
        mut request: Value,
        report: &mut FilterReport,
    ) -> Result<JsonObject, Refusal> {
        let (call, limit) = {
            let state = self.replica.state();
            let config = state.config();
            let User { uid, gid, name, group, groups, .. } = user;
            request["version"] = VERSION.into();
            request["cluster"] = json!(config.cluster_name);
            request["user"] = json!({
                "name": name, "uid": uid, "group": group, "gid": gid, "groups": groups,
                "default_account": defaults::default_account(&state, user),
            });
            request["partitions"] = defaults::partitions(&state, user).map(partition).collect();
            let call = ProgramCall {
                program: config.submit_filter.clone(),
                input: format!("{request}\n").into(),
                output_bytes: Some(OUTPUT_BYTES),
                ..ProgramCall::default()
            };
            (call, Duration::from_secs(config.submit_filter_timeout_s.into()))
        };
        let run = async { timeout(limit, self.run_program(call)).await };
        let late = |_| failure(format!("it gave no answer within {} s", limit.as_secs()));
        let output = self.in_filter_turn(user, run).await?.map_err(late)?.map_err(failure)?;
        let response = match output.trim_ascii() {
            [] => Response::default(),
            text => serde_json::from_slice(text)
                .map_err(|cause| failure(format!("its answer cannot be read: {cause}")))?,
        };
        report.verdicts.message += &user_lines(&response.message.unwrap_or_default(), "");
        match response.refuse {
            Some(message) => Err(refuse_with(Code::Filtered, message)),
            None => Ok(response.set),
        }
    }
}

fn failure(cause: impl ToString) -> Refusal {
    filter_report::failure("SubmitFilter", cause)
}

fn partition(partition: &PartitionConfig) -> Value {
    json!({
        "name": partition.name,
        "default": partition.is_default,
        "state": partition.state().as_str_name().to_ascii_lowercase(),
        "max_time_minutes": partition.max_time_minutes,
        "default_time_minutes": partition.default_time_minutes,
        "min_nodes": partition.min_nodes,
        "max_nodes": partition.max_nodes,
    })
}

fn amendments(before: &JsonObject, after: &JsonObject) -> Vec<Amendment> {
    let changed = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
    let amendment = |(name, value): (&String, &Value)| Amendment {
        field: name.clone(),
        // The value that the filter replaced has not passed any check of its size.
        from: format!("{:.NAME_BYTES$}", before.get(name).unwrap_or(&Value::Null).to_string()),
        to: format!("{:.NAME_BYTES$}", value.to_string()),
        ..Amendment::default()
    };
    changed.map(amendment).collect()
}
