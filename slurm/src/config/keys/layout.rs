//! The keys of `slurm.conf` that decide where jobs and tasks go: units of allocation, binding,
//! defaults for GPUs, the network and MPI.

use muster_proto::v1::selection::Unit;
use muster_proto::v1::{Binding, Config, GpuDefaults, Selection, StepDefaults};

use super::topology;
use crate::config::table::key::{ConfigKey, put, shown_key, unsupported};
use crate::config::table::value::{
    ValueError, boolean, either, is_any, joined, list, mebibytes, program, short_text, whole,
};
use crate::syntax::binding::{cpu_kind_name, default_cpu_kind};
use crate::syntax::{ExpectedSyntax, look_up, without_prefix};

const INTERACTIVE: &str = "use_interactive_step";

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key(
        "AllowSpecResourcesUsage",
        |c, v| put(&mut c.selection.get_or_insert_default().allows_core_spec, boolean(v)),
        |c| either(c.selection.unwrap_or_default().allows_core_spec, "Yes", "No"),
    ),
    shown_key(
        "DefCpuPerGPU",
        |c, v| default_cpus(&mut c.gpu_defaults, v),
        |c| show_default_cpus(c.gpu_defaults),
    ),
    shown_key(
        "DefMemPerGPU",
        |c, v| default_memory(&mut c.gpu_defaults, v),
        |c| show_default_memory(c.gpu_defaults),
    ),
    shown_key(
        "InteractiveStepOptions",
        |c, v| put(&mut steps(c).interactive_options, short_text(v)),
        |c| Some(interactive_options(&c.step_defaults.clone().unwrap_or_default()).into()),
    ),
    shown_key("LaunchParameters", launch_parameters, |c| {
        let is_used = c.step_defaults.as_ref().is_some_and(|steps| steps.uses_interactive_step);
        either(is_used, INTERACTIVE, "(null)")
    }),
    shown_key("MpiDefault", mpi_default, |c| {
        joined(c.step_defaults.iter().map(|it| it.mpi.clone()))
    }),
    shown_key(
        "PmixLibrary",
        |c, v| put(&mut c.pmix_library, program(v)),
        |c| joined([c.pmix_library.clone()]),
    ),
    shown_key("TopologyParam", topology::parameters, |c| {
        either(c.topology.as_ref().is_some_and(|it| it.is_optional), topology::OPTIONAL, "(null)")
    }),
    shown_key("TopologyPlugin", topology::plugin, topology::show_plugin),
];

pub(super) fn steps(config: &mut Config) -> &mut StepDefaults {
    config.step_defaults.get_or_insert_default()
}

/// What follows `srun` in the command of a bare `salloc`.
pub fn interactive_options(steps: &StepDefaults) -> &str {
    match steps.interactive_options.as_str() {
        "" => "--interactive --preserve-env --pty $SHELL",
        given => given,
    }
}

fn launch_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    steps(config).uses_interactive_step = list(text).any(|word| is_any(word, &[INTERACTIVE]));
    unsupported(list(text).filter(|word| !is_any(word, &[INTERACTIVE])))
}

fn mpi_default(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let plugin = without_prefix(text, "mpi/").unwrap_or(text);
    // Such as `pmix_v4`.
    let plugin = without_prefix(plugin, "pmix").map_or(plugin, |_| "pmix");
    let known = look_up(&[("", ""), ("none", ""), ("pmi2", "pmi2"), ("pmix", "pmix")], plugin);
    steps(config).mpi = known.unwrap_or_default().into();
    unsupported(known.is_none().then_some(plugin))
}

pub(super) fn default_cpus(field: &mut Option<GpuDefaults>, text: &str) -> Result<(), ValueError> {
    set_defaults(field, GpuDefaults { cpus: whole(text)?, ..field.unwrap_or_default() })
}

pub(super) fn default_memory(
    field: &mut Option<GpuDefaults>,
    text: &str,
) -> Result<(), ValueError> {
    set_defaults(field, GpuDefaults { memory_mib: mebibytes(text)?, ..field.unwrap_or_default() })
}

fn set_defaults(field: &mut Option<GpuDefaults>, new: GpuDefaults) -> Result<(), ValueError> {
    put(field, Ok(Some(new).filter(|new| *new != GpuDefaults::default())))
}

pub(super) fn show_default_cpus(field: Option<GpuDefaults>) -> Option<String> {
    field.filter(|defaults| defaults.cpus > 0).map(|defaults| defaults.cpus.to_string())
}

pub(super) fn show_default_memory(field: Option<GpuDefaults>) -> Option<String> {
    field.filter(|it| it.memory_mib > 0).map(|it| it.memory_mib.to_string())
}

/// Parses the `CpuBind` of a node or a partition.
pub(super) fn cpu_bind(text: &str) -> Result<Option<i32>, ExpectedSyntax> {
    let kind = default_cpu_kind(text).map(i32::from);
    let is_known = kind.is_some() || is_any(text, &["", "off"]);
    is_known.then_some(kind).ok_or(ExpectedSyntax("none, socket, ldom, core or thread"))
}

pub(super) fn show_cpu_bind(kind: Option<i32>) -> Option<String> {
    Some(cpu_kind_name(kind?.try_into().ok()?).into())
}

/// The values of `SelectTypeParameters` and `TaskPluginParam`, until the files are read.
#[derive(Default)]
pub struct LayoutSettings {
    selection: Selection,
    binding: Binding,
    /// `None` if `SelectTypeParameters` does not say.
    allocates_memory: Option<bool>,
}

const UNITS: [(&str, Unit); 3] =
    [("CR_CORE", Unit::Core), ("CR_CPU", Unit::Cpu), ("CR_SOCKET", Unit::Socket)];
const FLAGS: [&str; 4] =
    ["CR_ONE_TASK_PER_CORE", "CR_CORE_DEFAULT_DIST_BLOCK", "CR_PACK_NODES", "ENFORCE_BINDING_GRES"];

fn flags<'a>(selection: &'a mut Selection, binding: &'a mut Binding) -> [&'a mut bool; 4] {
    let Selection { one_task_per_core, packs_steps, near_gpus, .. } = selection;
    [one_task_per_core, &mut binding.fills_sockets, packs_steps, near_gpus]
}

impl LayoutSettings {
    pub fn select_parameters(&mut self, text: &str) -> Result<(), ValueError> {
        let flags = flags(&mut self.selection, &mut self.binding).into_iter().zip(FLAGS);
        flags.for_each(|(is_set, name)| *is_set = list(text).any(|word| is_any(word, &[name])));
        self.allocates_memory = None;
        self.selection.set_unit(Unit::Core);
        let mut others = Vec::new();
        for word in list(text).filter(|word| !is_any(word, &FLAGS) && !is_any(word, &["NONE"])) {
            let upper = word.to_ascii_uppercase();
            let stem = upper.strip_suffix("_MEMORY");
            match look_up(&UNITS, stem.unwrap_or(word)) {
                Some(unit) => self.selection.set_unit(unit),
                None if stem == Some("CR") => {}
                None => {
                    others.push(word);
                    continue;
                }
            }
            self.allocates_memory = self.allocates_memory.max(Some(stem.is_some()));
        }
        unsupported(others)
    }

    /// Takes the options of `TaskPluginParam` that are about binding, and returns the others.
    pub fn task_parameters<'a>(&mut self, text: &'a str) -> Vec<&'a str> {
        let kind = |word| default_cpu_kind(word).map(i32::from);
        let fallback = |word| kind(without_prefix(word, "autobind=")?);
        self.binding.kind = list(text).find_map(kind);
        self.binding.fallback = list(text).find_map(fallback);
        self.binding.verbose = list(text).any(|word| is_any(word, &["Verbose"]));
        let is_taken = |word| kind(word).or(fallback(word)).is_some() || is_any(word, &["Verbose"]);
        list(text).filter(|word| !is_taken(word)).collect()
    }

    /// `is_automatic` tells whether `TaskPlugin` has `task/affinity`. What has its default value is
    /// left unset.
    pub fn settle(&self, config: &mut Config, is_automatic: bool) {
        config.memory_is_allocated = self.allocates_memory.unwrap_or(!config.whole_nodes);
        let allows_core_spec = config.selection.is_some_and(|it| it.allows_core_spec);
        let selection = Selection { allows_core_spec, ..self.selection };
        config.selection = Some(selection).filter(|it| *it != Selection::default());
        let binding = Binding { is_automatic, ..self.binding };
        config.binding = Some(binding).filter(|it| *it != Binding::default());
        config.topology.take_if(|topology| *topology == Default::default());
    }
}

pub fn show_select_parameters(config: &Config) -> String {
    let mut selection = config.selection.unwrap_or_default();
    let mut binding = config.binding.unwrap_or_default();
    let unit = UNITS.iter().find(|(_, unit)| *unit == selection.unit()).map_or("", |it| it.0);
    let unit = format!("{unit}{}", if config.memory_is_allocated { "_MEMORY" } else { "" });
    let set = flags(&mut selection, &mut binding).into_iter().zip(FLAGS).filter(|it| *it.0);
    Vec::from_iter([&*unit].into_iter().chain(set.map(|(_, name)| name))).join(",")
}

/// The options of `TaskPluginParam` that are about binding.
pub fn show_task_parameters(config: &Config) -> impl Iterator<Item = String> {
    let Binding { kind, fallback, verbose, .. } = config.binding.unwrap_or_default();
    let fallback = show_cpu_bind(fallback).map(|name| format!("autobind={name}"));
    [show_cpu_bind(kind), fallback, verbose.then(|| "verbose".into())].into_iter().flatten()
}
