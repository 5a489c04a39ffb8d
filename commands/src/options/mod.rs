//! Parses the command line of every Slurm command. Each command has one table, which drives
//! parsing, variables and help.
//!
//! A command's settings are some type `S`, and each [`Opt`] has a function that changes them.
//! `--help`, `--usage` and `--version` are rows too: see [`Opt::help`].

mod getopt;
mod help;
mod interface;
mod reasons;
mod row;
#[cfg(test)]
mod tests;
mod typography;

use std::ffi::{OsStr, OsString};

pub use getopt::{OptionScanner, ScannedWord};
use muster_client::console;
use muster_client::console::Exit;
pub use reasons::reason;
pub use row::{Opt, OptionAction, OptionArgument, OptionSetter, OptionValue, put, set};
pub use typography::refuse_typography;

/// Implements `AsMut` for parts of a command's settings, so that the command can use the shared
/// option rows that change those parts.
macro_rules! parts {
    ($settings:ty { $($field:ident: $part:ty),+ }) => {$(
        impl AsMut<$part> for $settings {
            fn as_mut(&mut self) -> &mut $part {
                &mut self.$field
            }
        }
    )+};
}

pub(crate) use parts;

/// The version of Slurm that Muster reports.
pub const RELEASE: &str = "24.11.5";

/// The line of `--version`, which tools parse.
pub fn version_line() -> String {
    format!("slurm {RELEASE}\n")
}

/// A command's table of options and its help text.
///
/// [`Self::parse`] applies the environment and a command line to the settings `S`, and returns the
/// operands. A command with other sources of options calls [`Self::apply_variables`] and
/// [`Self::apply_words`] itself, lowest precedence first.
pub struct CommandSyntax<S> {
    pub name: &'static str,
    /// What follows the options in the usage line.
    pub operands: &'static str,
    pub summary: &'static str,
    pub order: OperandOrder,
    /// The exit status for an unknown option or a missing argument.
    pub misuse_status: u8,
    pub options: Vec<Opt<S>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandOrder {
    /// Options may follow operands.
    Permute,
    /// The first operand ends the options.
    StopAtOperand,
}

impl<S> CommandSyntax<S> {
    /// Applies the variables, then the command line, whose first word is the command's name.
    /// Returns the operands.
    pub fn parse(&self, settings: &mut S, args: &[OsString]) -> Result<Vec<OsString>, Exit> {
        self.apply_variables(settings, |name| std::env::var_os(name))?;
        self.apply_words(settings, args.get(1..).unwrap_or_default())
    }

    /// Applies the options among `words` in order, and returns the operands.
    pub fn apply_words(&self, settings: &mut S, words: &[OsString]) -> Result<Vec<OsString>, Exit> {
        let mut operands = Vec::new();
        for item in self.scan(words) {
            match item? {
                ScannedWord::Option(option, value) => self.apply(settings, option, value)?,
                ScannedWord::Operand(word) => operands.push(word.to_owned()),
            }
        }
        Ok(operands)
    }

    pub fn scan<'a>(&'a self, words: &'a [OsString]) -> OptionScanner<'a, S> {
        OptionScanner::new(self, words)
    }

    /// Applies each option whose variable is set.
    pub fn apply_variables(
        &self,
        settings: &mut S,
        get: impl Fn(&str) -> Option<OsString>,
    ) -> Result<(), Exit> {
        for option in &self.options {
            let Some((name, text)) =
                option.variables.iter().find_map(|name| Some((name, get(name)?)))
            else {
                continue;
            };
            let value = match option.argument {
                OptionArgument::None if !switches_on(&text) => continue,
                OptionArgument::Required(_) if text.is_empty() => continue,
                OptionArgument::None => None,
                _ => Some(text.as_os_str()).filter(|text| !text.is_empty()),
            };
            let applied = self.apply(settings, option, value);
            applied.map_err(|exit| {
                exit.and_advice(format_args!("this comes from the variable {name}"))
            })?;
        }
        Ok(())
    }

    pub fn apply(
        &self,
        settings: &mut S,
        option: &Opt<S>,
        value: Option<&OsStr>,
    ) -> Result<(), Exit> {
        let long = option.long;
        let show = |text: String| console::print(text).and(Err(Exit::silent(0)));
        match option.action {
            OptionAction::Set(set) => set(settings, OptionValue::new(long, value)),
            OptionAction::Unsupported => {
                let refused = Exit::error(format_args!("--{long} is not supported"));
                Err(reason(long).into_iter().fold(refused, Exit::and_advice))
            }
            OptionAction::Ignored => {
                console::notice(
                    self.name,
                    format_args!("warning: --{long} has no effect in Muster"),
                );
                Ok(())
            }
            OptionAction::Satisfied => Ok(()),
            OptionAction::Help => show(self.help()),
            OptionAction::Usage => show(self.usage()),
            OptionAction::Version => show(version_line()),
        }
    }
}

/// Whether a variable turns on an option that has no argument. As in Slurm, the value must be
/// empty, `yes`, or a number other than 0.
pub(crate) fn switches_on(text: &OsStr) -> bool {
    let number = text.to_str().and_then(|text| text.parse::<i64>().ok());
    text.is_empty() || text.eq_ignore_ascii_case("yes") || number.is_some_and(|number| number != 0)
}
