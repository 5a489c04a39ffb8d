//! Gives the rows of [`muster_slurm::job_options`] to the option engine.

use muster_client::console::Exit;
use muster_slurm::job_options::{
    self, ArgumentSyntax, OptionEffect, OptionSpelling, SubmitCommand,
};

use super::value::{option_input, refuse};
use super::{JobRequest, hooks};
use crate::options::{Opt, OptionValue};

/// The input variables of a command's own options, by the option's long name.
pub type OptionVariables = &'static [(&'static str, &'static [&'static str])];

/// All the options of `command`: the job options, and then its `own`. An option of its own
/// replaces the job option with the same name.
pub fn options_with<S: AsMut<JobRequest>>(
    command: SubmitCommand,
    own: impl IntoIterator<Item = Opt<S>>,
    variables: OptionVariables,
) -> Vec<Opt<S>> {
    let mut own = Vec::from_iter(own);
    for (long, names) in variables {
        let option = own.iter_mut().find(|option| option.long == *long);
        option.expect("a variable belongs to an option").variables = names;
    }
    let shared = job_options::options()
        .iter()
        .filter(|spelling| spelling.commands.contains(&command))
        .filter(|spelling| own.iter().all(|option| option.long != spelling.long));
    let mut options = Vec::from_iter(shared.map(|spelling| for_engine(command, spelling)));
    options.extend(own);
    options
}

/// The job option with this name, for a command that lists it among its own in `--help`.
pub fn shared_option<S: AsMut<JobRequest>>(command: SubmitCommand, long: &str) -> Opt<S> {
    for_engine(command, spelling(long))
}

fn spelling(long: &str) -> &'static OptionSpelling {
    let found = job_options::options().iter().find(|spelling| spelling.long == long);
    found.expect("the name comes from the table of job options")
}

fn for_engine<S: AsMut<JobRequest>>(
    command: SubmitCommand,
    spelling: &'static OptionSpelling,
) -> Opt<S> {
    let mut option = match spelling.argument {
        ArgumentSyntax::None => Opt::<S>::flag(spelling.long),
        ArgumentSyntax::Required(placeholder) => Opt::value(spelling.long, placeholder),
        ArgumentSyntax::Optional(placeholder) => Opt::optional(spelling.long, placeholder),
    };
    option.short = spelling.short;
    option.variables = spelling.variables(command);
    match spelling.effect {
        OptionEffect::Unsupported => option,
        OptionEffect::Ignored => option.ignored(),
        OptionEffect::SetsSpec(_) | OptionEffect::SetsResources(_) | OptionEffect::Hook(_) => {
            option.does(spelling.help, |settings, value| apply(settings.as_mut(), value))
        }
    }
}

/// The engine's setters are plain functions, so this one finds its row by the option's name.
fn apply(request: &mut JobRequest, value: OptionValue) -> Result<(), Exit> {
    let applied = match spelling(value.option).effect {
        OptionEffect::SetsSpec(parse) => parse(&mut request.spec, option_input(value)),
        OptionEffect::SetsResources(parse) => parse(&mut request.resources, option_input(value)),
        OptionEffect::Hook(hook) => return hooks::apply(hook, request, value),
        OptionEffect::Ignored | OptionEffect::Unsupported => Ok(()),
    };
    applied.map_err(refuse)
}
