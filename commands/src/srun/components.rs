//! Splits the command line of `srun` into components, and gives each the variables of its own job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use muster_client::console::Exit;
use muster_proto::v1::JobSpec;
use muster_slurm::limits::COMPONENTS;
use muster_slurm::syntax::number;
use muster_slurm::variables::{HET_SIZE, of_component, of_request};

use super::{SrunSettings, table};
use crate::job;
use crate::job::OptionOrigin;
use crate::options::{OptionValue, ScannedWord};

pub type EnvironmentPairs = [(OsString, OsString)];

/// One component of a step, as its options describe it.
pub struct ParsedComponent {
    pub settings: SrunSettings,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The offset of its job within a heterogeneous job.
    pub group: u32,
    pub variables: Vec<(OsString, OsString)>,
    /// Whether the variables describe the job that the step will run in.
    pub inherits_counts: bool,
}

pub fn look_up(variables: &EnvironmentPairs, name: &str) -> Option<OsString> {
    let found = variables.iter().find(|(known, value)| known == name && !value.is_empty());
    found.map(|(_, value)| value.clone())
}

/// A component with several groups in `--het-group` stands for one in each. A component without a
/// command runs that of the next.
pub fn parse(
    words: &[OsString],
    variables: &EnvironmentPairs,
) -> Result<Vec<ParsedComponent>, Exit> {
    let command = table::command();
    let value_of = |words: &[OsString], long: &str| {
        let values = command.scan(words).flatten().filter_map(|item| match item {
            ScannedWord::Option(option, value) if option.long == long => value,
            _ => None,
        });
        values.last().map(OsString::from)
    };
    let parts = Vec::from_iter(words.split(|word| word == job::SEPARATOR));
    let enclosing =
        look_up(variables, "SLURM_JOB_ID").or_else(|| look_up(variables, "SLURM_JOBID"));
    let job = value_of(parts[0], "jobid").or(enclosing.clone());
    let inherits_counts = job == enclosing;
    let has_groups = job.is_none() || inherits_counts && look_up(variables, HET_SIZE).is_some();
    let in_step = look_up(variables, "SLURM_STEP_ID").is_some();
    let is_a_request = |name: &str| match name {
        // Inside a step, these variables describe that step and request nothing.
        "SLURM_CPU_BIND" | "SLURM_DISTRIBUTION" => !in_step,
        // Nodes set this variable for every job, so a new job does not take it from the enclosing
        // job's environment.
        "SLURM_OOM_KILL_STEP" => job.is_some() || look_up(variables, "SLURM_TASK_PID").is_none(),
        _ => job.is_none() || !table::UNREAD_WITHIN_JOB.contains(&name),
    };
    let mut components: Vec<ParsedComponent> = Vec::new();
    for words in parts {
        let next = components.last().filter(|_| has_groups).map_or(0, |last| last.group + 1);
        let named = value_of(words, "het-group").filter(|_| job.is_some());
        let named =
            named.map(|list| groups(OptionValue::new("het-group", Some(&list)))).transpose()?;
        for group in named.unwrap_or(vec![next]) {
            job::check_component_count(components.len() + 1)?;
            let variables = of_group(variables, if job.is_some() { group } else { 0 });
            let mut settings =
                components.last().map(|it| it.settings.next_component()).unwrap_or_default();
            settings.job.origin = OptionOrigin::Variable;
            let is_first = components.is_empty();
            command.apply_variables(&mut settings, |name| {
                let is_read =
                    is_a_request(name) && (is_first || describes_component(name.as_bytes()));
                let found = variables.iter().find(|(known, _)| known == name && is_read);
                found.map(|(_, value)| value.clone())
            })?;
            settings.job.origin = OptionOrigin::CommandLine;
            let command = command.apply_words(&mut settings, words)?;
            components.push(ParsedComponent {
                settings,
                command,
                group,
                variables,
                inherits_counts,
            });
        }
    }
    for index in (1..components.len()).rev() {
        if components[index - 1].command.is_empty() {
            components[index - 1].command = components[index].command.clone();
        }
    }
    Ok(components)
}

/// Parses a list such as `0,2-3`.
pub fn groups(value: OptionValue) -> Result<Vec<u32>, Exit> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range =
            number::<u32>(first)?..=number(last).filter(|last| *last < COMPONENTS as u32)?;
        (!range.is_empty()).then_some(range)
    };
    let ranges: Option<Vec<_>> =
        value.text().trim_matches(['[', ']']).split(',').map(range).collect();
    let ranges = ranges.ok_or_else(|| job::invalid(value, "expected offsets, such as 0,2-3"))?;
    Ok(std::collections::BTreeSet::from_iter(ranges.into_iter().flatten()).into_iter().collect())
}

/// Whether a variable has a value of its own in each component of a job.
fn describes_component(name: &[u8]) -> bool {
    let counts = ["SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_NPROCS", "SLURM_NTASKS"];
    let requests = of_request(&JobSpec::default()).into_iter().map(|(name, _)| name);
    requests.chain(counts).any(|known| known.as_bytes() == name)
}

/// The variables as they would be in the job's component at this offset.
fn of_group(variables: &EnvironmentPairs, group: u32) -> Vec<(OsString, OsString)> {
    if group == 0 {
        return variables.to_vec();
    }
    let suffix = of_component("", group as usize);
    let own = variables.iter().filter_map(|(name, value)| {
        let name = name.to_str()?.strip_suffix(&suffix)?;
        describes_component(name.as_bytes()).then(|| (name.into(), value.clone()))
    });
    let shared = variables.iter().filter(|(name, _)| !describes_component(name.as_bytes()));
    shared.cloned().chain(own).collect()
}

impl SrunSettings {
    /// The settings that the next component's options are applied to.
    fn next_component(&self) -> Self {
        let mut next = Self {
            job: self.job.next_component(),
            inheritance: self.inheritance.clone(),
            waiting: self.waiting,
            job_id: self.job_id,
            test_only: self.test_only,
            routes: self.routes.clone(),
            policy: self.policy,
            ..Self::default()
        };
        next.tasks.label = self.tasks.label;
        next.tasks.unbuffered = self.tasks.unbuffered;
        next.tasks.task_prolog = self.tasks.task_prolog.clone();
        next.tasks.task_epilog = self.tasks.task_epilog.clone();
        next
    }
}
