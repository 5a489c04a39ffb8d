//! Converts a command's table of options for the libraries that write man pages and completions.

use std::collections::BTreeSet;

use clap::{Arg, ArgAction, ValueHint};

use super::{CommandSyntax, OptionArgument};

impl<S> CommandSyntax<S> {
    /// Describes the command to clap. The result is never used for parsing.
    pub fn interface(&self) -> clap::Command {
        let mut letters = BTreeSet::new();
        let options = self.described().map(|option| {
            let help = match option.variables {
                [] => option.help.to_owned(),
                names => format!("{} [variable: {}]", option.help, names.join(", ")),
            };
            let letter = option.short.filter(|it| letters.insert(*it));
            let arg = Arg::new(option.long).long(option.long).short(letter).help(help);
            match option.argument {
                OptionArgument::None => arg.action(ArgAction::SetTrue),
                OptionArgument::Required(word) => arg.value_name(word),
                OptionArgument::Optional(word) => {
                    arg.value_name(word).num_args(0..=1).require_equals(true)
                }
            }
        });
        let operands = Arg::new("operands").num_args(0..).value_hint(ValueHint::AnyPath);
        let operands = operands.value_name(self.operands.trim_matches(['[', ']']));
        let end = self.summary.find(". ").or(self.summary.find('\n')).unwrap_or(self.summary.len());
        clap::Command::new(self.name)
            .version(env!("CARGO_PKG_VERSION"))
            .about(self.summary[..end].trim_end_matches('.'))
            .long_about(self.summary)
            .after_help(self.inactive_options())
            .disable_help_flag(true)
            .disable_version_flag(true)
            .args(options)
            .args((!self.operands.is_empty()).then_some(operands))
    }
}
