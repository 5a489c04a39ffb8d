//! The `#SBATCH` lines before a script's first command.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use muster_client::console;
use muster_client::console::Exit;

use super::script::{BatchScript, ScriptOrigin};
use super::{NAME, SbatchSettings};
use crate::job::MISUSE;
use crate::options::{CommandSyntax, OptionAction, ScannedWord, refuse_typography};

/// The words of all directives, which are parsed as one command line.
#[derive(Debug, Default)]
pub struct ScriptDirectives {
    file: String,
    pub words: Vec<OsString>,
    /// The line of each word.
    lines: Vec<usize>,
    /// The first line that looks like a directive and is not one, with the reason.
    misplaced: Option<(usize, &'static str)>,
    /// The first directive that is meant for another scheduler.
    foreign: Option<usize>,
}

pub fn read(script: &BatchScript) -> Result<ScriptDirectives, Exit> {
    let file = script.path().map_or("standard input".into(), |path| path.display().to_string());
    let mut header = ScriptDirectives { file, ..ScriptDirectives::default() };
    if script.origin == ScriptOrigin::Wrap {
        return Ok(header);
    }
    let mut commands_began = false;
    for (number, line) in (1..).zip(script.text.split(|&byte| byte == b'\n')) {
        match line.strip_prefix(b"#SBATCH").or(line.strip_prefix(b"#SLURM ")) {
            Some(_) if commands_began => {
                header.misplaced.get_or_insert((number, "follows the first command"));
                break;
            }
            Some(rest) => header.add(number, rest)?,
            None if commands_began => {}
            None if line.starts_with(b"#PBS") || line.starts_with(b"#BSUB") => {
                header.foreign.get_or_insert(number);
            }
            None if line.trim_ascii_start().starts_with(b"#SBATCH") => {
                header.misplaced.get_or_insert((number, "is indented"));
            }
            // A shell would take a line that is indented with a special space for a command.
            None if is_hidden_directive(line) => header.add(number, line)?,
            None => commands_began = !matches!(line.trim_ascii_start(), [] | [b'#', ..]),
        }
    }
    Ok(header)
}

fn is_hidden_directive(line: &[u8]) -> bool {
    let is_space = |c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}');
    String::from_utf8_lossy(line).trim_start_matches(is_space).starts_with("#SBATCH")
}

impl ScriptDirectives {
    fn place(&self, line: usize) -> String {
        format!("{}: line {line}", self.file)
    }

    fn add(&mut self, line: usize, text: &[u8]) -> Result<(), Exit> {
        let fatal =
            |cause| Exit::silent(1).and_named(format_args!("fatal: {}: {cause}", self.place(line)));
        self.words.extend(split(text).map_err(fatal)?);
        self.lines.resize(self.words.len(), line);
        Ok(())
    }

    /// Applies the words from `first` on, up to the end of their component. Returns where the next
    /// component begins.
    pub fn apply(
        &self,
        command: &CommandSyntax<SbatchSettings>,
        settings: &mut SbatchSettings,
        first: usize,
    ) -> Result<Option<usize>, Exit> {
        let mut scanner = command.scan(&self.words[first..]);
        while let Some(item) = scanner.next() {
            let place = || self.place(self.lines[first + scanner.position()]);
            let unsupported =
                |what: &str| Exit::error(format_args!("{}: {what} is not supported yet", place()));
            // Scripts match on Slurm's messages, which name no line, so the line is given in a
            // hint.
            let hinted = |exit: Exit| exit.and_advice(format_args!("see {}", place()));
            match item.map_err(hinted)? {
                ScannedWord::Option(option, _)
                    if matches!(option.action, OptionAction::Unsupported) =>
                {
                    return Err(unsupported(&format!("--{}", option.long)));
                }
                ScannedWord::Option(option, value) => {
                    command.apply(settings, option, value).map_err(hinted)?
                }
                ScannedWord::Operand(word) if word == "hetjob" || word == "packjob" => {
                    return Ok(Some(first + scanner.position() + 1));
                }
                ScannedWord::Operand(word) => {
                    let exit = Exit::error(format_args!(
                        "Invalid directive found in batch script: {}",
                        word.display()
                    ));
                    return Err(hinted(exit).with_status(MISUSE));
                }
            }
        }
        Ok(None)
    }

    pub fn warn(&self, ignore_foreign: bool) {
        if let Some((line, reason)) = self.misplaced {
            console::advise(
                NAME,
                format_args!("{}: this #SBATCH {reason}, so it is ignored", self.place(line)),
            );
        }
        if let Some(line) = self.foreign.filter(|_| !ignore_foreign) {
            console::notice(
                NAME,
                format_args!("warning: {}: #PBS and #BSUB lines have no effect", self.place(line)),
            );
        }
    }
}

/// Splits a directive into words. Quotes and backslashes protect spaces and `#`, which otherwise
/// begins a comment even within a word.
pub fn split(text: &[u8]) -> Result<Vec<OsString>, String> {
    let mut words = Vec::new();
    let mut word = None::<Vec<u8>>;
    let mut quote = None;
    let mut rest = text;
    while let Some((&byte, after)) = rest.split_first() {
        if quote.is_none() {
            refuse_typography(rest, matches!(word.as_deref(), None | Some(b"-")))?;
        }
        rest = after;
        match (quote, byte) {
            (_, b'\\') => word.get_or_insert_default().extend(rest.split_off_first()),
            (Some(open), _) if open == byte => quote = None,
            (None, b'"' | b'\'') => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            (None, b'#') => break,
            (None, _) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    match quote {
        Some(open) => {
            Err(format!("Unmatched `{}` in [{}]", char::from(open), String::from_utf8_lossy(text)))
        }
        None => Ok(words.into_iter().chain(word).map(OsString::from_vec).collect()),
    }
}
