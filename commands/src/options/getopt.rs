//! Splits words into options and operands as glibc's `getopt_long` does, with its messages.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;

use muster_client::console::Exit;

use super::{CommandSyntax, OperandOrder, Opt, OptionArgument, refuse_typography};

pub enum ScannedWord<'a, S> {
    Option(&'a Opt<S>, Option<&'a OsStr>),
    Operand(&'a OsStr),
}

/// Iterates over the options and operands of a command line, without applying them.
pub struct OptionScanner<'a, S> {
    command: &'a CommandSyntax<S>,
    words: &'a [OsString],
    taken: usize,
    /// The letters that remain of a word with several short options, such as `-HJ`.
    cluster: &'a [u8],
    options_ended: bool,
}

impl<'a, S> OptionScanner<'a, S> {
    pub(super) fn new(command: &'a CommandSyntax<S>, words: &'a [OsString]) -> Self {
        Self { command, words, taken: 0, cluster: &[], options_ended: false }
    }

    /// The index of the last word that was read.
    pub fn position(&self) -> usize {
        self.taken.saturating_sub(1)
    }

    fn word(&mut self) -> Option<&'a OsStr> {
        let word = self.words.get(self.taken)?;
        self.taken += 1;
        Some(word)
    }

    fn misuse(&self, message: impl Display) -> Exit {
        let CommandSyntax { name, misuse_status, .. } = *self.command;
        Exit::silent(misuse_status)
            .and_named(message)
            .and_bare(format_args!("Try \"{name} --help\" for more information"))
    }

    fn short(&mut self, letter: u8, rest: &'a [u8]) -> Result<ScannedWord<'a, S>, Exit> {
        self.cluster = &[];
        let shown = letter.escape_ascii();
        let option = self.command.options.iter().find(|option| option.short == Some(letter.into()));
        let option =
            option.ok_or_else(|| self.misuse(format_args!("invalid option -- '{shown}'")))?;
        let value = match option.argument {
            OptionArgument::None => {
                self.cluster = rest;
                None
            }
            _ if !rest.is_empty() => Some(OsStr::from_bytes(rest)),
            OptionArgument::Optional(_) => None,
            OptionArgument::Required(_) => Some(self.word().ok_or_else(|| {
                self.misuse(format_args!("option requires an argument -- '{shown}'"))
            })?),
        };
        Ok(ScannedWord::Option(option, value))
    }

    fn long(&mut self, word: &'a [u8]) -> Result<ScannedWord<'a, S>, Exit> {
        let mut halves = word.splitn(2, |&byte| byte == b'=');
        let option = self.resolve(halves.next().unwrap_or_default(), OsStr::from_bytes(word))?;
        let long = option.long;
        let value = match (option.argument, halves.next()) {
            (OptionArgument::None, Some(_)) => {
                return Err(
                    self.misuse(format_args!("option '--{long}' doesn't allow an argument"))
                );
            }
            (OptionArgument::Required(_), None) => Some(self.word().ok_or_else(|| {
                self.misuse(format_args!("option '--{long}' requires an argument"))
            })?),
            (_, joined) => joined.map(OsStr::from_bytes),
        };
        Ok(ScannedWord::Option(option, value))
    }

    /// Finds the option with this name, or else the only option whose name begins with it.
    fn resolve(&self, name: &[u8], word: &OsStr) -> Result<&'a Opt<S>, Exit> {
        let options = self.command.options.iter();
        let matches: Vec<_> =
            options.filter(|option| option.long.as_bytes().starts_with(name)).collect();
        if let Some(exact) = matches.iter().find(|option| option.long.len() == name.len()) {
            return Ok(exact);
        }
        let word = word.display();
        match matches[..] {
            [] => Err(self.misuse(format_args!("unrecognized option '--{word}'"))),
            // Rows that share a letter are names of one option.
            [first, ref others @ ..]
                if others.iter().all(|o| o.short.is_some() && o.short == first.short) =>
            {
                Ok(first)
            }
            _ => {
                let names: String =
                    matches.iter().map(|option| format!(" '--{}'", option.long)).collect();
                Err(self
                    .misuse(format_args!("option '--{word}' is ambiguous; possibilities:{names}")))
            }
        }
    }
}

/// Refuses a word that would be an option if its leading dashes were plain hyphens.
fn refuse_pasted_option(word: &[u8]) -> Result<(), String> {
    let rest = word.strip_prefix(b"-").unwrap_or(word);
    let is_dash = refuse_typography(rest, false).is_ok();
    if is_dash && rest.iter().any(u8::is_ascii_alphabetic) {
        refuse_typography(rest, true)
    } else {
        Ok(())
    }
}

impl<'a, S> Iterator for OptionScanner<'a, S> {
    type Item = Result<ScannedWord<'a, S>, Exit>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some((&letter, rest)) = self.cluster.split_first() {
            return Some(self.short(letter, rest));
        }
        let word = self.word()?;
        Some(match word.as_bytes() {
            _ if self.options_ended => Ok(ScannedWord::Operand(word)),
            _ if let Err(cause) = refuse_pasted_option(word.as_bytes()) => Err(self.misuse(cause)),
            b"--" => {
                self.options_ended = true;
                return self.next();
            }
            [b'-', b'-', long @ ..] => self.long(long),
            [b'-', letter, rest @ ..] => self.short(*letter, rest),
            _ => {
                self.options_ended = self.command.order == OperandOrder::StopAtOperand;
                Ok(ScannedWord::Operand(word))
            }
        })
    }
}
