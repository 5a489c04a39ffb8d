//! One row of a command's table of options, and the value that its action receives.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use muster_client::console::Exit;

pub type Setter<S> = fn(&mut S, Value) -> Result<(), Exit>;

/// An option. A row is built as `Opt::value("time", "TIME").short('t').does("Its help", setter)`,
/// and is not supported until it is told what it does.
pub struct Opt<S> {
    pub long: &'static str,
    pub short: Option<char>,
    pub argument: Argument,
    /// The first of these that is set counts.
    pub variables: &'static [&'static str],
    /// Empty for a second name of another option, which help leaves out.
    pub help: &'static str,
    pub action: Action<S>,
}

/// Each holds the word that stands for the argument in help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    None,
    Required(&'static str),
    /// Counts only when it is joined to the option.
    Optional(&'static str),
}

pub enum Action<S> {
    Set(Setter<S>),
    /// Refused by name.
    Unsupported,
    /// Harmless to drop: accepted with a warning.
    Ignored,
    /// Asks for what Muster does anyway.
    Satisfied,
    Help,
    Usage,
    Version,
}

impl<S> Opt<S> {
    const fn new(long: &'static str, argument: Argument) -> Self {
        Self { long, short: None, argument, variables: &[], help: "", action: Action::Unsupported }
    }

    pub const fn flag(long: &'static str) -> Self {
        Self::new(long, Argument::None)
    }

    pub const fn value(long: &'static str, placeholder: &'static str) -> Self {
        Self::new(long, Argument::Required(placeholder))
    }

    pub const fn optional(long: &'static str, placeholder: &'static str) -> Self {
        Self::new(long, Argument::Optional(placeholder))
    }

    /// `--help`, without a letter, since most commands use `-h` for something else.
    pub const fn help() -> Self {
        Self { help: "Show this help", action: Action::Help, ..Self::flag("help") }
    }

    pub const fn usage() -> Self {
        Self { help: "List the options briefly", action: Action::Usage, ..Self::flag("usage") }
    }

    /// `--version` and `-V`.
    pub const fn version() -> Self {
        let help = "Show the version of Slurm that this answers as";
        Self { help, action: Action::Version, ..Self::flag("version").short('V') }
    }

    pub const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub const fn env(self, variables: &'static [&'static str]) -> Self {
        Self { variables, ..self }
    }

    pub const fn does(self, help: &'static str, set: Setter<S>) -> Self {
        Self { help, action: Action::Set(set), ..self }
    }

    pub const fn ignored(self) -> Self {
        Self { action: Action::Ignored, ..self }
    }

    pub const fn satisfied(self, help: &'static str) -> Self {
        Self { help, action: Action::Satisfied, ..self }
    }
}

/// An option's argument. One that was not given reads as empty.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    /// The option's long name.
    pub option: &'static str,
    pub given: Option<&'a OsStr>,
}

impl<'a> Value<'a> {
    pub fn new(option: &'static str, given: Option<&'a OsStr>) -> Self {
        Self { option, given }
    }

    pub fn os(self) -> &'a OsStr {
        self.given.unwrap_or_default()
    }

    pub fn bytes(self) -> &'a [u8] {
        self.os().as_bytes()
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn text(self) -> Cow<'a, str> {
        self.os().to_string_lossy()
    }

    /// The entries between commas, without empty ones.
    pub fn list(self) -> Vec<String> {
        self.text().split(',').filter(|entry| !entry.is_empty()).map(String::from).collect()
    }
}

/// Stores a value that was read well, which is all that most setters do.
pub fn put<T>(field: &mut T, value: Result<T, Exit>) -> Result<(), Exit> {
    *field = value?;
    Ok(())
}
