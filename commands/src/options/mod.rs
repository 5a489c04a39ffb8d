//! The command line of every Slurm command. One table a command drives parsing, variables and help.
//!
//! A command's settings are some type `S`, and each [`Opt`] has a function that changes them.
//! `--help`, `--usage` and `--version` are rows too: see [`Opt::help`].

mod getopt;
mod help;
mod interface;
#[cfg(test)]
mod manual;
mod row;
#[cfg(test)]
mod tests;
mod typography;

use std::ffi::{OsStr, OsString};

pub use getopt::{Item, Scanner};
use muster_client::console;
use muster_client::console::Exit;
pub use row::{Action, Argument, Opt, Setter, Value, put};
pub use typography::refuse_typography;

/// Lets settings take the shared rows that change these parts of them: `parts!(Settings { job: Job })`.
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

/// The Slurm that Muster answers as. Tools parse this line.
pub const VERSION: &str = "slurm 22.05.8";

pub struct Command<S> {
    pub name: &'static str,
    /// What follows the options in the usage line.
    pub operands: &'static str,
    pub summary: &'static str,
    pub order: Order,
    /// The exit status for an unknown option or a missing argument.
    pub misuse_status: u8,
    pub options: Vec<Opt<S>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Options may follow operands.
    Permute,
    /// The first operand ends the options.
    StopAtOperand,
}

impl<S> Command<S> {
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
                Item::Option(option, value) => self.apply(settings, option, value)?,
                Item::Operand(word) => operands.push(word.to_owned()),
            }
        }
        Ok(operands)
    }

    pub fn scan<'a>(&'a self, words: &'a [OsString]) -> Scanner<'a, S> {
        Scanner::new(self, words)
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
                Argument::None if !switches_on(&text) => continue,
                Argument::Required(_) if text.is_empty() => continue,
                Argument::None => None,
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
            Action::Set(set) => set(settings, Value::new(long, value)),
            Action::Unsupported => Err(Exit::error(format_args!("--{long} is not supported yet"))),
            Action::Ignored => {
                console::notice(
                    self.name,
                    format_args!("warning: --{long} has no effect in Muster"),
                );
                Ok(())
            }
            Action::Satisfied => Ok(()),
            Action::Help => show(self.help()),
            Action::Usage => show(self.usage()),
            Action::Version => show(format!("{VERSION}\n")),
        }
    }
}

/// Slurm's rule for the variable of an option without an argument: empty, `yes`, or a number but 0.
fn switches_on(text: &OsStr) -> bool {
    let number = text.to_str().and_then(|text| text.parse::<i64>().ok());
    text.is_empty() || text.eq_ignore_ascii_case("yes") || number.is_some_and(|number| number != 0)
}
