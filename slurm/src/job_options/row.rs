//! One row of the table of job options, and the calls that build it.

use muster_proto::v1::{JobSpec, Resources, gpu_request, memory};

use super::change::{ChangeBuilder, ChangeRule, UpdateKey};
use super::display::{DisplayKey, DisplayValue};
use super::filter::FilterField;
use super::value::{OptionError, OptionInput};

/// A command that submits jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubmitCommand {
    Sbatch,
    Salloc,
    Srun,
}

/// Whether an option takes an argument, with the word that stands for the argument in help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArgumentSyntax {
    None,
    Required(&'static str),
    Optional(&'static str),
}

type OptionParser<T> = fn(&mut T, OptionInput) -> Result<(), OptionError>;

/// What a command does when it is given an option.
#[derive(Clone, Copy)]
pub enum OptionEffect {
    SetsSpec(OptionParser<JobSpec>),
    SetsResources(OptionParser<Resources>),
    Hook(CommandSideOption),
    /// The command accepts the option with a warning.
    Ignored,
    /// The command refuses the option by name.
    Unsupported,
}

/// An option that the command applies itself, because the option reads a file or depends on
/// other options. The code is in `commands/src/job/hooks.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandSideOption {
    JobName,
    WorkDir,
    Clusters,
    Memory(memory::Per),
    Gres,
    Gpus(gpu_request::Per),
    NodeList,
    NodeFile,
    ExcludedNodes,
    Hint,
    ExtraNodeInfo,
    TresPerTask,
    Requeue,
}

/// A job option as `sbatch`, `salloc` and `srun` read it.
pub struct OptionSpelling {
    pub long: &'static str,
    pub short: Option<char>,
    pub argument: ArgumentSyntax,
    /// An option with no help text is left out of `--help`.
    pub help: &'static str,
    pub effect: OptionEffect,
    /// The commands that have the option.
    pub commands: &'static [SubmitCommand],
    /// The input variables, indexed by [`SubmitCommand`].
    variables: [Vec<&'static str>; 3],
    /// The one of `srun`'s variables that `srun` does not read within a job.
    pub unread_within_job: Option<&'static str>,
}

impl OptionSpelling {
    /// The variables that give the option to `command`. The first that is set counts.
    pub fn variables(&self, command: SubmitCommand) -> &[&'static str] {
        &self.variables[command as usize]
    }
}

/// A variable that a job's processes get.
pub(super) struct JobVariable {
    pub name: &'static str,
    pub value: fn(&JobSpec) -> Option<String>,
}

/// The most bytes that the leader accepts in one field of a specification.
pub struct SizeLimit {
    /// The field, in the words of the refusal.
    pub what: &'static str,
    pub bytes: usize,
    pub measure: fn(&JobSpec) -> usize,
}

/// A row begins with [`flag`], [`value`], [`optional`] or [`without_option`], and the other calls
/// follow in any order. An option is refused as unsupported until its row gives it an effect.
#[derive(Default)]
pub(super) struct OptionRow {
    pub spelling: Option<OptionSpelling>,
    /// The fields of `JobSpec` and `Resources` that the row accounts for. Only tests read them.
    #[cfg_attr(not(test), allow(dead_code))]
    pub fields: &'static str,
    pub job_variables: Vec<JobVariable>,
    pub size_limits: Vec<SizeLimit>,
    pub change_rules: Vec<ChangeRule>,
    pub update_keys: Vec<UpdateKey>,
    pub filter_fields: Vec<FilterField>,
    pub display_keys: Vec<DisplayKey>,
}

/// `--long`.
pub(super) fn flag(long: &'static str) -> OptionRow {
    OptionRow::new(long, ArgumentSyntax::None)
}

/// `--long=PLACEHOLDER`.
pub(super) fn value(long: &'static str, placeholder: &'static str) -> OptionRow {
    OptionRow::new(long, ArgumentSyntax::Required(placeholder))
}

/// `--long[=PLACEHOLDER]`.
pub(super) fn optional(long: &'static str, placeholder: &'static str) -> OptionRow {
    OptionRow::new(long, ArgumentSyntax::Optional(placeholder))
}

/// A field that the submitting command fills in by itself.
pub(super) fn without_option(field: &'static str) -> OptionRow {
    OptionRow { fields: field, ..OptionRow::default() }
}

impl OptionRow {
    fn new(long: &'static str, argument: ArgumentSyntax) -> Self {
        let spelling = OptionSpelling {
            long,
            short: None,
            argument,
            help: "",
            effect: OptionEffect::Unsupported,
            commands: &[SubmitCommand::Sbatch, SubmitCommand::Salloc, SubmitCommand::Srun],
            variables: Default::default(),
            unread_within_job: None,
        };
        Self { spelling: Some(spelling), ..Self::default() }
    }

    fn spelled(mut self, edit: impl FnOnce(&mut OptionSpelling)) -> Self {
        edit(self.spelling.as_mut().expect("the row has an option"));
        self
    }

    fn effect(self, fields: &'static str, effect: OptionEffect) -> Self {
        Self { fields, ..self.spelled(|option| option.effect = effect) }
    }

    fn variable(self, command: SubmitCommand, name: &'static str) -> Self {
        self.spelled(|option| option.variables[command as usize].push(name))
    }

    pub fn short(self, letter: char) -> Self {
        self.spelled(|option| option.short = Some(letter))
    }

    pub fn help(self, help: &'static str) -> Self {
        self.spelled(|option| option.help = help)
    }

    /// Only these commands have the option.
    pub fn only(self, commands: &'static [SubmitCommand]) -> Self {
        self.spelled(|option| option.commands = commands)
    }

    /// `parse` sets these fields of `JobSpec`, whose names are separated by spaces.
    pub fn sets(self, fields: &'static str, parse: OptionParser<JobSpec>) -> Self {
        self.effect(fields, OptionEffect::SetsSpec(parse))
    }

    /// `parse` sets these fields of `Resources`.
    pub fn requests(self, fields: &'static str, parse: OptionParser<Resources>) -> Self {
        self.effect(fields, OptionEffect::SetsResources(parse))
    }

    /// The command's own code sets these fields.
    pub fn hook(self, fields: &'static str, hook: CommandSideOption) -> Self {
        self.effect(fields, OptionEffect::Hook(hook))
    }

    /// The option is accepted with a warning, and has no effect.
    pub fn ignored(self) -> Self {
        self.effect("", OptionEffect::Ignored)
    }

    /// Adds a variable that `sbatch` reads as this option. Of several, the first that is set counts.
    pub fn sbatch(self, variable: &'static str) -> Self {
        self.variable(SubmitCommand::Sbatch, variable)
    }

    pub fn salloc(self, variable: &'static str) -> Self {
        self.variable(SubmitCommand::Salloc, variable)
    }

    pub fn srun(self, variable: &'static str) -> Self {
        self.variable(SubmitCommand::Srun, variable)
    }

    /// Adds a variable that `srun` reads only outside a job. Within a job the variable describes
    /// that job, and reading it would make each step ask for all that the job has.
    pub fn srun_outside_job(self, variable: &'static str) -> Self {
        self.srun(variable).spelled(|option| option.unread_within_job = Some(variable))
    }

    /// The job's processes get this variable, unless `value` returns `None`.
    pub fn exports(mut self, name: &'static str, value: fn(&JobSpec) -> Option<String>) -> Self {
        self.job_variables.push(JobVariable { name, value });
        self
    }

    /// The leader refuses a job for which `measure` returns more than `bytes`.
    pub fn limit(
        mut self,
        what: &'static str,
        bytes: usize,
        measure: fn(&JobSpec) -> usize,
    ) -> Self {
        self.size_limits.push(SizeLimit { what, bytes, measure });
        self
    }

    /// `scontrol update` or the submit filter can make this change.
    pub fn change<T>(mut self, change: ChangeBuilder<T>) -> Self {
        self.change_rules.push(change.rule);
        self.update_keys.extend(change.update_keys);
        self.filter_fields.extend(change.filter_field);
        self
    }

    /// The submit filter sees this field, and cannot set it.
    pub fn filter_reads(
        mut self,
        name: &'static str,
        get: fn(&JobSpec) -> serde_json::Value,
    ) -> Self {
        self.filter_fields.push(FilterField { name, get, set: None });
        self
    }

    /// `scontrol show job` prints this key: in Slurm's place for it if the record has one, and
    /// else on a line at the end, unless the value is blank.
    pub fn shows(mut self, name: &'static str, value: fn(&JobSpec) -> DisplayValue) -> Self {
        self.display_keys.push(DisplayKey { name, value });
        self
    }
}
