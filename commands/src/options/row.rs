//! One row of a command's table of options, and the value that its action receives.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use muster_client::console::Exit;
use muster_slurm::job_options::parse::comma_list;

pub type OptionSetter<S> = fn(&mut S, OptionValue) -> Result<(), Exit>;

/// One option of a command. A row is built as `Opt::value("time", "TIME").short('t').does("Its
/// help", setter)`. The option is refused as unsupported unless `does`, `ignored` or `satisfied` is
/// called.
pub struct Opt<S> {
    pub long: &'static str,
    pub short: Option<char>,
    pub argument: OptionArgument,
    /// The environment variables that stand for the option. The first one that is set counts.
    pub variables: &'static [&'static str],
    /// The help text. It is empty for an alias of another option, which help leaves out.
    pub help: &'static str,
    pub action: OptionAction<S>,
}

/// Whether an option takes an argument. The text is the argument's placeholder in help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionArgument {
    None,
    Required(&'static str),
    /// The argument counts only when it is in the same word as the option.
    Optional(&'static str),
}

pub enum OptionAction<S> {
    Set(OptionSetter<S>),
    /// The option is refused by name.
    Unsupported,
    /// The option is harmless to drop, and is accepted with a warning.
    Ignored,
    /// The option asks for what Muster does anyway.
    Satisfied,
    Help,
    Usage,
    Version,
}

impl<S> Opt<S> {
    const fn new(long: &'static str, argument: OptionArgument) -> Self {
        Self {
            long,
            short: None,
            argument,
            variables: &[],
            help: "",
            action: OptionAction::Unsupported,
        }
    }

    pub const fn flag(long: &'static str) -> Self {
        Self::new(long, OptionArgument::None)
    }

    pub const fn value(long: &'static str, placeholder: &'static str) -> Self {
        Self::new(long, OptionArgument::Required(placeholder))
    }

    pub const fn optional(long: &'static str, placeholder: &'static str) -> Self {
        Self::new(long, OptionArgument::Optional(placeholder))
    }

    /// `--help`, without a letter, since most commands use `-h` for something else.
    pub const fn help() -> Self {
        Self { help: "Show this help", action: OptionAction::Help, ..Self::flag("help") }
    }

    pub const fn usage() -> Self {
        Self {
            help: "List the options briefly",
            action: OptionAction::Usage,
            ..Self::flag("usage")
        }
    }

    /// `--version` and `-V`.
    pub const fn version() -> Self {
        let help = "Show the version of Slurm that this answers as";
        Self { help, action: OptionAction::Version, ..Self::flag("version").short('V') }
    }

    pub const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub const fn env(self, variables: &'static [&'static str]) -> Self {
        Self { variables, ..self }
    }

    pub const fn does(self, help: &'static str, set: OptionSetter<S>) -> Self {
        Self { help, action: OptionAction::Set(set), ..self }
    }

    pub const fn ignored(self) -> Self {
        Self { action: OptionAction::Ignored, ..self }
    }

    pub const fn satisfied(self, help: &'static str) -> Self {
        Self { help, action: OptionAction::Satisfied, ..self }
    }
}

/// The argument that was given to an option. A missing argument reads as empty.
#[derive(Clone, Copy, Debug)]
pub struct OptionValue<'a> {
    /// The option's long name.
    pub option: &'static str,
    pub given: Option<&'a OsStr>,
}

impl<'a> OptionValue<'a> {
    pub fn new(option: &'static str, given: Option<&'a OsStr>) -> Self {
        Self { option, given }
    }

    pub fn os(self) -> &'a OsStr {
        self.given.unwrap_or_default()
    }

    pub fn bytes(self) -> &'a [u8] {
        self.os().as_bytes()
    }

    /// The argument as text, with U+FFFD for bytes that are not UTF-8.
    pub fn text(self) -> Cow<'a, str> {
        self.os().to_string_lossy()
    }

    /// The entries between commas, without empty ones.
    pub fn list(self) -> Vec<String> {
        comma_list(&self.text())
    }
}

/// Stores a parsed value, or passes on its error.
pub fn put<T>(field: &mut T, value: Result<T, Exit>) -> Result<(), Exit> {
    *field = value?;
    Ok(())
}

/// Stores a value that needs no parsing.
pub fn set<T>(setting: &mut T, value: T) -> Result<(), Exit> {
    *setting = value;
    Ok(())
}
