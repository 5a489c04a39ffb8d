//! Puts each submission and update of a job to the site's `SubmitFilter`, which may amend or refuse
//! it.

use std::time::Duration;

use muster_core::decide;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Amendment, JobChange, JobSpec, Refusal, UpdateJobs, User};
use muster_slurm::limits::COMPONENTS;
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::Uid;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;

use super::fields::{self, JsonObject};
use crate::controller::Controller;
use crate::leader::handle::FilterOutcome;
use crate::platform::{Platform, ProgramCall};

/// The version of the JSON request. It rises only if a field changes its meaning or is removed.
const VERSION: u32 = 1;
const OUTPUT_BYTES: u64 = 64 << 10;

/// What the submit filter prints. serde puts this type's name in the errors that users see.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Response {
    refuse: Option<String>,
    #[serde(default)]
    set: JsonObject,
}

impl<P: Platform> Controller<P> {
    pub(crate) async fn filter(&self, user: &User, action: &mut Action) -> FilterOutcome {
        // The box keeps every command's future small where there is no filter.
        if self.has_filter() {
            Box::pin(self.filter_action(user, action)).await
        } else {
            Ok(Vec::new())
        }
    }

    async fn filter_action(&self, user: &User, action: &mut Action) -> FilterOutcome {
        match action {
            Action::Submit(submit) => {
                let script = submit.payload.as_ref().map(|payload| &payload.script[..]);
                let mut amended = Vec::new();
                for job in submit.spec.iter_mut().chain(&mut submit.components).take(COMPONENTS) {
                    amended.extend(
                        self.filter_job(user, job, Some(script.unwrap_or_default())).await?,
                    );
                }
                Ok(amended)
            }
            Action::UpdateJobs(update) => self.filter_update(user, update).await,
            _ => Ok(Vec::new()),
        }
    }

    /// Filters a job for `--test-only`. Such a job has no script, and its amendments are not
    /// logged.
    pub(crate) async fn filter_trial(&self, user: &User, job: &mut JobSpec) -> FilterOutcome {
        if self.has_filter() { self.filter_job(user, job, None).await } else { Ok(Vec::new()) }
    }

    fn has_filter(&self) -> bool {
        !self.replica.state().config().submit_filter.is_empty()
    }

    async fn filter_job(
        &self,
        user: &User,
        job: &mut JobSpec,
        script: Option<&[u8]>,
    ) -> FilterOutcome {
        let before = fields::of_job(job);
        let request = json!({
            "action": "submit",
            "test_only": script.is_none(),
            "job": before,
            "script": fields::text(script.unwrap_or_default()),
        });
        for (name, value) in self.ask(user, request).await? {
            // A field that the filter returns unchanged is left alone, so that it keeps its exact
            // bytes.
            if before.get(&name) != Some(&value) {
                decide::change(job, fields::change(&name, &value).map_err(failure)?);
            }
        }
        Ok(amendments(&before, &fields::of_job(job)))
    }

    async fn filter_update(&self, user: &User, update: &mut UpdateJobs) -> FilterOutcome {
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
        for (name, value) in self.ask(user, request).await? {
            if before.get(&name) != Some(&value) {
                // Changes are made in order, so the filter's changes override the user's.
                let field = Some(fields::change(&name, &value).map_err(failure)?);
                update.changes.push(JobChange { field });
            }
        }
        Ok(amendments(&before, &describe(update)))
    }

    /// Runs the filter, and returns the fields that it sets.
    async fn ask(&self, user: &User, mut request: Value) -> Result<JsonObject, Refusal> {
        let slot = self.filter_users.admit(Uid(user.uid))?;
        let (call, limit) = {
            let state = self.replica.state();
            let config = state.config();
            let User { uid, gid, name, group, groups } = user;
            request["version"] = VERSION.into();
            request["cluster"] = json!(config.cluster_name);
            request["user"] = json!({
                "name": name, "uid": uid, "group": group, "gid": gid, "groups": groups,
            });
            let call = ProgramCall {
                program: config.submit_filter.clone(),
                input: format!("{request}\n").into(),
                output_bytes: Some(OUTPUT_BYTES),
                ..ProgramCall::default()
            };
            (call, Duration::from_secs(config.submit_filter_timeout_s.into()))
        };
        let run = async {
            let _turn = self.filter_turns.acquire().await;
            timeout(limit, self.run_program(call)).await
        };
        let late = |_| failure(format!("it gave no answer within {} s", limit.as_secs()));
        let output = slot.serve(run).await.map_err(late)?.map_err(failure)?;
        let response = match output.trim_ascii() {
            [] => Response::default(),
            text => serde_json::from_slice(text)
                .map_err(|cause| failure(format!("its answer cannot be read: {cause}")))?,
        };
        match response.refuse {
            Some(message) => Err(refuse_with(Code::Filtered, message)),
            None => Ok(response.set),
        }
    }
}

fn failure(cause: impl ToString) -> Refusal {
    let detail = format!("SubmitFilter: {:.NAME_BYTES$}", cause.to_string());
    warn!("{}", detail.escape_debug());
    refuse_with(Code::FilterFailed, detail)
}

fn amendments(before: &JsonObject, after: &JsonObject) -> Vec<Amendment> {
    let changed = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
    let amendment = |(name, value): (&String, &Value)| Amendment {
        field: name.clone(),
        // The value that the filter replaced has not passed any check of its size.
        from: format!("{:.NAME_BYTES$}", before.get(name).unwrap_or(&Value::Null).to_string()),
        to: format!("{:.NAME_BYTES$}", value.to_string()),
    };
    changed.map(amendment).collect()
}
