//! Puts each submission and update of a job to the site's `SubmitFilter`, which may amend or refuse it.

use std::time::Duration;

use muster_core::decide;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Amendment, JobChange, JobSpec, Refusal, UpdateJobs, User};
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::Uid;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use super::Call;
use super::fields::{self, Object};
use crate::service::{Controller, World};
use crate::turnstile::Turnstile;

/// Of the JSON. It rises only if a field changes its meaning or goes.
const VERSION: u32 = 1;
/// The programs that run at once, in all and for one user.
const RUNNING: usize = 16;
const RUNNING_PER_USER: usize = 4;
const OUTPUT_BYTES: u64 = 64 << 10;

/// What the filter changed, or why the request goes no further.
pub type Verdict = Result<Vec<Amendment>, Refusal>;

pub struct Filtering {
    users: Turnstile,
    turns: Semaphore,
}

impl Default for Filtering {
    fn default() -> Self {
        Self { users: Turnstile::new(RUNNING_PER_USER), turns: Semaphore::new(RUNNING) }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Response {
    refuse: Option<String>,
    #[serde(default)]
    set: Object,
}

impl<W: World> Controller<W> {
    pub(crate) async fn filter(&self, user: &User, action: &mut Action) -> Verdict {
        match action {
            _ if !self.has_filter() => Ok(Vec::new()),
            Action::Submit(submit) => {
                let script = submit.payload.as_ref().map(|payload| &payload.script[..]);
                let Some(job) = &mut submit.spec else { return Ok(Vec::new()) };
                self.filter_job(user, job, Some(script.unwrap_or_default())).await
            }
            Action::UpdateJobs(update) => self.filter_update(user, update).await,
            _ => Ok(Vec::new()),
        }
    }

    /// A trial has no script, and its amendments go into no log.
    pub(crate) async fn filter_trial(&self, user: &User, job: &mut JobSpec) -> Verdict {
        if self.has_filter() { self.filter_job(user, job, None).await } else { Ok(Vec::new()) }
    }

    fn has_filter(&self) -> bool {
        !self.replica.state().config().submit_filter.is_empty()
    }

    async fn filter_job(&self, user: &User, job: &mut JobSpec, script: Option<&[u8]>) -> Verdict {
        let before = fields::of_job(job);
        let request = json!({
            "action": "submit",
            "test_only": script.is_none(),
            "job": before,
            "script": fields::text(script.unwrap_or_default()),
        });
        for (name, value) in self.ask(user, request).await? {
            // A field that is handed back as it was stays as it was, to the byte.
            if before.get(&name) != Some(&value) {
                decide::change(job, fields::change(&name, &value).map_err(failure)?);
            }
        }
        Ok(amendments(&before, &fields::of_job(job)))
    }

    async fn filter_update(&self, user: &User, update: &mut UpdateJobs) -> Verdict {
        let describe = |update: &UpdateJobs| -> Object {
            update.changes.iter().filter_map(|it| fields::of_change(it.field.as_ref()?)).collect()
        };
        let (before, picked) = (describe(update), update.filter.clone().unwrap_or_default());
        let tasks = picked.tasks.iter().map(|tasks| {
            let indexes = TaskSet::from_ranges(&tasks.ranges).unwrap_or_default();
            format!("{}_[{}]", tasks.array, array::format(&indexes))
        });
        let ids = Vec::from_iter(picked.ids.iter().map(u64::to_string).chain(tasks));
        let request =
            json!({"action": "update", "job": before, "job_ids": ids, "job_names": picked.names});
        for (name, value) in self.ask(user, request).await? {
            if before.get(&name) != Some(&value) {
                // Changes are made in order, so the filter's have the last word.
                let field = Some(fields::change(&name, &value).map_err(failure)?);
                update.changes.push(JobChange { field });
            }
        }
        Ok(amendments(&before, &describe(update)))
    }

    /// Gives the fields to set.
    async fn ask(&self, user: &User, mut request: Value) -> Result<Object, Refusal> {
        let place = self.filtering.users.join(Uid(user.uid))?;
        let (call, limit) = {
            let state = self.replica.state();
            let (config, User { uid, gid, name, group, groups }) = (state.config(), user);
            request["version"] = VERSION.into();
            request["cluster"] = json!(config.cluster_name);
            request["user"] = json!({
                "name": name, "uid": uid, "group": group, "gid": gid, "groups": groups,
            });
            let call = Call {
                program: config.submit_filter.clone(),
                input: format!("{request}\n").into(),
                output_bytes: Some(OUTPUT_BYTES),
                ..Call::default()
            };
            (call, Duration::from_secs(config.submit_filter_timeout_s.into()))
        };
        let run = async {
            let _turn = self.filtering.turns.acquire().await;
            timeout(limit, self.run_program(call)).await
        };
        let late = |_| failure(format!("it gave no answer within {} s", limit.as_secs()));
        let output = place.serve(run).await.map_err(late)?.map_err(failure)?;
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

fn amendments(before: &Object, after: &Object) -> Vec<Amendment> {
    let changed = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
    let amendment = |(name, value): (&String, &Value)| Amendment {
        field: name.clone(),
        // What the filter replaced has passed no check of its size.
        from: format!("{:.NAME_BYTES$}", before.get(name).unwrap_or(&Value::Null).to_string()),
        to: format!("{:.NAME_BYTES$}", value.to_string()),
    };
    changed.map(amendment).collect()
}
