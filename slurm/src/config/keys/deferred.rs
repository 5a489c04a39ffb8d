//! The keys of `slurm.conf` whose meaning depends on other keys or files.

use muster_proto::v1::{Config, IgnoredSettings, Privacy};

use super::cgroup::{CgroupFile, PluginSettings};
use super::layout::LayoutSettings;
use super::{cgroup, layout, plugstack, unbuilt};
use crate::config::error::FileLine;
use crate::config::lexer::KeyValue;
use crate::config::table::key::{KeyTable, key, put, unsupported};
use crate::config::table::value::{ValueError, is_any, joined, list, positive, short_text, whole};
use crate::limits::LIST_ENTRIES;
use crate::syntax::ExpectedSyntax;

/// Slurm waits at least this many times `MessageTimeout` before it calls a step unkillable.
const MESSAGE_TIMEOUTS: u32 = 5;

/// Collects such settings while the files are read. [`settle`](Self::settle) then writes them into
/// the configuration.
#[derive(Default)]
pub struct DeferredSettings {
    pub plugins: PluginSettings,
    /// `None` if there is no `cgroup.conf`.
    pub cgroup_file: Option<CgroupFile>,
    /// `PrivateData` in `slurmdbd.conf`.
    pub database_privacy: Privacy,
    /// The line on which `AccountingStorageType` names slurmdbd.
    pub database_named_at: Option<FileLine>,
    /// `PlugStackConfig`.
    pub plugstack: Option<Vec<u8>>,
    /// `MusterIgnore`.
    ignored: Vec<String>,
    stores_environments: bool,
    /// `AccountingStoreFlags` is given, and lacks `job_script`.
    omits_scripts: bool,
    layout: LayoutSettings,
    unkillable_timeout_s: Option<u32>,
    message_timeout_s: u32,
}

pub const TABLE: KeyTable<DeferredSettings> = KeyTable {
    place: "slurm.conf",
    supported: &[&[
        key("AccountingStoreFlags", store_flags),
        key("JobAcctGatherParams", |d, v| d.plugins.gather_parameters(v)),
        key("MusterIgnore", ignore),
        key("SelectTypeParameters", |d, v| d.layout.select_parameters(v)),
        key("TaskPlugin", |d, v| d.plugins.task_plugin(v)),
        key("TaskPluginParam", |d, v| {
            d.plugins.task_plugin_parameters(d.layout.task_parameters(v))
        }),
        key("UnkillableStepTimeout", |d, v| {
            put(&mut d.unkillable_timeout_s, positive(v).map(Some))
        }),
    ]],
    unbuilt: unbuilt::UNBUILT,
};

/// Each `MusterIgnore` line adds to the list.
fn ignore(deferred: &mut DeferredSettings, text: &str) -> Result<(), ValueError> {
    for setting in list(text) {
        if deferred.ignored.len() == LIST_ENTRIES || setting.contains(char::is_control) {
            return Err(ExpectedSyntax("a short list of keys, or of KEY=OPTION").into());
        }
        deferred.ignored.push(short_text(setting)?);
    }
    Ok(())
}

fn store_flags(deferred: &mut DeferredSettings, text: &str) -> Result<(), ValueError> {
    let names = |flag| list(text).any(|word| is_any(word, &[flag]));
    deferred.stores_environments = names("job_env");
    deferred.omits_scripts = !names("job_script");
    let met = ["job_comment", "job_env", "job_extra", "job_script"];
    unsupported(list(text).filter(|word| !is_any(word, &met)))
}

impl DeferredSettings {
    /// Records the keys that have no effect of their own but influence other keys.
    pub fn observe(&mut self, (key, value): KeyValue, place: &FileLine) {
        let text = str::from_utf8(value).unwrap_or_default();
        if is_any(key, &["AccountingStorageType"]) {
            let is_named = is_any(text, &["accounting_storage/slurmdbd"]);
            self.database_named_at = is_named.then(|| place.clone());
        } else if is_any(key, &["MessageTimeout"]) {
            self.message_timeout_s = whole(text).unwrap_or_default();
        } else if is_any(key, &[plugstack::KEY]) {
            self.plugstack = (!is_any(text, &["", "(null)"])).then(|| value.into());
        }
    }

    /// Whether `MusterIgnore` names the key, or this option of the key.
    pub fn ignores(&self, key: &str, option: &str) -> bool {
        let stem = option.split_once('=').map_or(option, |(stem, _)| stem);
        self.ignored.iter().any(|setting| match setting.split_once('=') {
            Some((named, value)) => is_any(named, &[key]) && is_any(value, &[option, stem]),
            None => is_any(setting, &[key]),
        })
    }

    pub fn settle(&self, config: &mut Config) {
        config.enforcement = cgroup::resolve(&self.plugins, self.cgroup_file.as_ref());
        // Until here only `ScriptRetention` can have set `keeps_environments`, and that key keeps
        // scripts too.
        let has_retention = config.keeps_environments;
        config.drops_scripts = self.omits_scripts && !has_retention;
        config.keeps_environments |= self.stores_environments;
        self.layout.settle(config, self.plugins.has_affinity);
        let least = self.message_timeout_s.saturating_mul(MESSAGE_TIMEOUTS);
        config.unkillable_timeout_s =
            self.unkillable_timeout_s.unwrap_or(config.unkillable_timeout_s.max(least));
        let Privacy { jobs, usage, directory, reservations, events } = self.database_privacy;
        let hidden = config.privacy.get_or_insert_default();
        hidden.jobs |= jobs;
        hidden.usage |= usage;
        hidden.directory |= directory;
        hidden.reservations |= reservations;
        hidden.events |= events;
        let settings = self.ignored.clone();
        config.ignored = (!settings.is_empty()).then_some(IgnoredSettings { settings });
        config.step_defaults.take_if(|defaults| *defaults == Default::default());
    }
}

/// Lists the deferred keys as `scontrol show config` does.
pub fn describe(config: &Config) -> Vec<(&'static str, String)> {
    let stored = [
        Some("job_comment"),
        config.keeps_environments.then_some("job_env"),
        (!config.drops_scripts).then_some("job_script"),
    ];
    let kills_step = config.enforcement.is_some_and(|enforced| enforced.oom_kills_step);
    let ignored = config.ignored.as_ref().map(|it| it.settings.join(","));
    let binds = config.binding.is_some_and(|binding| binding.is_automatic);
    let task_parameters =
        layout::show_task_parameters(config).chain(kills_step.then(|| "OOMKillStep".into()));
    vec![
        ("MusterIgnore", ignored.filter(|list| !list.is_empty()).unwrap_or("(null)".into())),
        ("SelectTypeParameters", layout::show_select_parameters(config)),
        ("UnkillableStepTimeout", format!("{} sec", config.unkillable_timeout_s)),
        ("AccountingStoreFlags", Vec::from_iter(stored.into_iter().flatten()).join(",")),
        // Every job has a cgroup. The keys of `cgroup.conf` say what it enforces.
        ("TaskPlugin", if binds { "task/affinity,task/cgroup" } else { "task/cgroup" }.into()),
        ("TaskPluginParam", joined(task_parameters).unwrap_or_default()),
    ]
}
