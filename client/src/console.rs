//! Prints a command's output and errors, and gives its exit status.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use muster_proto::v1::Refusal;

use crate::visible::visible;

/// What a shell reports for a process that SIGPIPE ended.
const CLOSED_PIPE: u8 = 128 + 13;

/// How a command ends: an exit status, and the lines to print on standard error. Start from
/// [`Self::silent`] or [`Self::error`], add lines with the `and_` methods, and return the result as
/// the error that [`finish`] takes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exit {
    pub status: u8,
    /// Whether the cluster gave no answer, in which case another try may succeed.
    pub is_outage: bool,
    lines: Vec<StderrLine>,
}

#[derive(Debug, PartialEq, Eq)]
enum StderrLine {
    /// The line is printed after the command's name.
    Named(String),
    Bare(String),
    /// The line is printed last, and only on a terminal, so that scripts see what Slurm would
    /// print.
    Advice(String),
}

impl Exit {
    pub fn silent(status: u8) -> Self {
        Self { status, ..Self::default() }
    }

    /// Prints `NAME: error: MESSAGE`, with status 1.
    pub fn error(message: impl Display) -> Self {
        Self::silent(1).and_error(message)
    }

    /// Prints a refusal's detail and advice without its code, with status 1.
    pub fn refusing(refusal: &Refusal) -> Self {
        let exit = refusal.detail.lines().fold(Self::silent(1), Self::and_error);
        refusal.advice.iter().fold(exit, Self::and_advice)
    }

    pub fn and_error(self, message: impl Display) -> Self {
        self.and_named(format_args!("error: {message}"))
    }

    /// Adds `NAME: MESSAGE`.
    pub fn and_named(self, message: impl Display) -> Self {
        self.and(StderrLine::Named(message.to_string()))
    }

    /// Adds a line without the command's name.
    pub fn and_bare(self, message: impl Display) -> Self {
        self.and(StderrLine::Bare(message.to_string()))
    }

    /// Adds a line that only a person at a terminal sees.
    pub fn and_advice(self, message: impl Display) -> Self {
        self.and(StderrLine::Advice(message.to_string()))
    }

    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    fn and(mut self, line: StderrLine) -> Self {
        self.lines.push(line);
        self.lines.sort_by_key(|line| matches!(line, StderrLine::Advice(_)));
        self
    }

    /// The text for standard error.
    pub fn text(&self, command: &str, terminal: bool) -> String {
        let shown = self.lines.iter().filter_map(|line| match line {
            StderrLine::Named(text) => Some(format!("{command}: {text}")),
            StderrLine::Bare(text) => Some(text.clone()),
            StderrLine::Advice(text) => terminal.then(|| format!("{command}: hint: {text}")),
        });
        // Messages quote what users typed, which must not drive the terminal.
        shown.map(|line| format!("{}\n", visible(line.as_bytes()))).collect()
    }
}

/// Writes the lines without the command's name, for callers that have no standard error, such as
/// the dashboard.
impl Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.lines.iter().try_for_each(
            |(StderrLine::Named(text) | StderrLine::Bare(text) | StderrLine::Advice(text))| {
                write!(f, "{} ", text.trim_start_matches("error: "))
            },
        )
    }
}

/// Converts an error in writing standard output. A reader that has closed the pipe, as `head` does,
/// draws no message. SIGPIPE stays ignored, since it would also end a command whose agent restarts.
impl From<io::Error> for Exit {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::silent(CLOSED_PIPE),
            _ => Self::error(format_args!("cannot write the output: {error}")),
        }
    }
}

/// Ends a command's `main`.
pub fn finish(command: &str, result: Result<(), Exit>) -> ExitCode {
    let exit = result.err().unwrap_or_default();
    complain(command, &exit);
    exit.status.into()
}

/// Prints the lines of `exit` without ending.
pub fn complain(command: &str, exit: &Exit) {
    if !exit.lines.is_empty() {
        // A failure to write to standard error cannot be reported anywhere.
        let _ = io::stderr().write_all(exit.text(command, io::stderr().is_terminal()).as_bytes());
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic when that is closed.
pub fn print(text: impl AsRef<[u8]>) -> Result<(), Exit> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref())?;
    Ok(stdout.flush()?)
}

/// Prints `NAME: MESSAGE` on standard error.
pub fn notice(command: &str, message: impl Display) {
    complain(command, &Exit::default().and_named(message));
}

/// Rings the bell, if standard error is a terminal.
pub fn ring() {
    if io::stderr().is_terminal() {
        let _ = io::stderr().write_all(b"\x07");
    }
}

/// Prints a hint on standard error, if that is a terminal.
pub fn advise(command: &str, message: impl Display) {
    complain(command, &Exit::default().and_advice(message));
}
