//! The keys of `slurm.conf` whose meaning depends on other keys or files, and so is settled last.

use muster_proto::v1::Config;

use super::enforcement::{self, CgroupFile, Plugins};
use super::key::{Fault, Table, key, unsupported};
use super::value::{is_any, list};

#[derive(Default)]
pub struct Draft {
    plugins: Plugins,
    /// `None` if there is no `cgroup.conf`.
    pub cgroup_file: Option<CgroupFile>,
    stores_environments: bool,
    /// `AccountingStoreFlags` is given, and lacks `job_script`.
    omits_scripts: bool,
}

pub const TABLE: Table<Draft> = Table {
    place: "slurm.conf",
    supported: &[&[
        key("AccountingStoreFlags", store_flags),
        key("JobAcctGatherParams", |d, v| d.plugins.gather_parameters(v)),
        key("TaskPlugin", |d, v| d.plugins.task_plugin(v)),
        key("TaskPluginParam", |d, v| d.plugins.task_plugin_parameters(v)),
    ]],
    not_needed: "",
    unsupported: "",
};

fn store_flags(draft: &mut Draft, text: &str) -> Result<(), Fault> {
    let names = |flag| list(text).any(|word| is_any(word, &[flag]));
    draft.stores_environments = names("job_env");
    draft.omits_scripts = !names("job_script");
    let met = ["job_comment", "job_env", "job_extra", "job_script"];
    unsupported(list(text).filter(|word| !is_any(word, &met)))
}

impl Draft {
    pub fn settle(&self, config: &mut Config) {
        config.enforcement = enforcement::resolve(&self.plugins, self.cgroup_file.as_ref());
        // So far only `ScriptRetention` has set this, and it speaks for scripts too.
        let has_retention = config.keeps_environments;
        config.drops_scripts = self.omits_scripts && !has_retention;
        config.keeps_environments |= self.stores_environments;
        config.step_defaults.take_if(|defaults| *defaults == Default::default());
    }
}

/// These keys as `scontrol show config` lists them.
pub fn describe(config: &Config) -> Vec<(&'static str, String)> {
    let stored = [
        Some("job_comment"),
        config.keeps_environments.then_some("job_env"),
        (!config.drops_scripts).then_some("job_script"),
    ];
    let kills_step = config.enforcement.is_some_and(|enforced| enforced.oom_kills_step);
    vec![
        ("AccountingStoreFlags", Vec::from_iter(stored.into_iter().flatten()).join(",")),
        // Every job has a cgroup. The keys of `cgroup.conf` say what it enforces.
        ("TaskPlugin", "task/cgroup".into()),
        ("TaskPluginParam", if kills_step { "OOMKillStep" } else { "(null)" }.into()),
    ]
}
