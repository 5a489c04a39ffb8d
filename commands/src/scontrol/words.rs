//! Parses the words of `scontrol`'s commands, and words their common errors.

use std::fmt::{self, Display};

use muster_client::console::Exit;
use muster_proto::v1::Refusal;
use muster_slurm::refusal;

/// A keyword, the length of its shortest abbreviation, and its meaning.
pub type Keyword<T> = (&'static str, usize, T);

/// The first keyword that `word` stands for, in any letter case.
pub fn find<T: Copy>(keywords: &[Keyword<T>], word: &str) -> Option<(&'static str, T)> {
    let found = keywords.iter().find(|(keyword, fewest, _)| {
        let start = keyword.get(..word.len());
        word.len() >= *fewest && start.is_some_and(|start| start.eq_ignore_ascii_case(word))
    });
    found.map(|&(keyword, _, meaning)| (keyword, meaning))
}

/// `KEY=VALUE`, `KEY+=VALUE` or `KEY-=VALUE`.
#[derive(Clone, Copy)]
pub struct KeyAssignment<'a> {
    pub key: &'a str,
    pub sign: Option<char>,
    pub value: &'a str,
}

impl<'a> KeyAssignment<'a> {
    pub fn of(word: &'a str) -> Option<Self> {
        let (left, value) = word.split_once('=')?;
        let key = left.strip_suffix(['+', '-']).unwrap_or(left);
        Some(Self { key, sign: left[key.len()..].chars().next(), value })
    }

    /// The value of a key that takes no sign. A sign gives an error message.
    pub fn plain(self) -> Result<&'a str, String> {
        self.sign
            .map_or(Ok(self.value), |sign| Err(format!("{}{sign}= is not supported", self.key)))
    }
}

impl Display for KeyAssignment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}={}", self.key, String::from_iter(self.sign), self.value)
    }
}

pub fn aborted(cause: impl Display) -> Exit {
    Exit::silent(1).and_bare(cause).and_bare("Request aborted")
}

pub fn unsupported(word: &str) -> Exit {
    aborted(format_args!("Update of this parameter is not supported: {word}"))
}

pub fn no_changes() -> Exit {
    Exit::silent(1).and_bare("No changes specified")
}

pub fn too_few(keyword: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("too few arguments for keyword:{keyword}"))
}

pub fn too_many(keyword: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("too many arguments for keyword:{keyword}"))
}

/// The word of a verb that takes exactly one.
pub fn only<'a>(verb: &str, words: &'a [String]) -> Result<&'a String, Exit> {
    match words {
        [] => Err(too_few(verb)),
        [word] => Ok(word),
        _ => Err(too_many(verb)),
    }
}

/// Splits at white space outside quotes, and drops the quotes.
pub fn split(line: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut quote = None;
    for character in line.chars() {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if character == open => quote = None,
            (None, _) if character.is_whitespace() => words.push(String::new()),
            _ => words.last_mut().into_iter().for_each(|word| word.push(character)),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

pub fn failed(failure: &str, refused: &Refusal) -> Exit {
    Exit::refusing(refused)
        .and_bare(format_args!("{failure}: {}", refusal::message(refused.code())))
}
