//! The words of a request: `KEY=VALUE`, `KEY+=VALUE`, bare names, and `where` and `set` between them.

use std::fmt::{self, Display};

use muster_client::console::Exit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// A word with no `=` is a name or a switch. It is its own value.
    Bare,
    Is,
    Plus,
    Minus,
}

#[derive(Clone, Copy, Debug)]
pub struct Word<'a> {
    text: &'a str,
    pub key: &'a str,
    pub sign: Sign,
    pub value: &'a str,
}

impl<'a> Word<'a> {
    pub fn new(text: &'a str) -> Self {
        let Some((key, value)) = text.split_once('=') else {
            return Self { text, key: text, sign: Sign::Bare, value: unquoted(text) };
        };
        let (key, sign) = match (key.strip_suffix('+'), key.strip_suffix('-')) {
            (Some(key), _) => (key, Sign::Plus),
            (_, Some(key)) => (key, Sign::Minus),
            _ => (key, Sign::Is),
        };
        Self { text, key: key.trim(), sign, value: unquoted(value) }
    }

    /// Whether it has a value, and one of these keys.
    pub fn has(&self, keys: &str) -> bool {
        self.sign != Sign::Bare && spells(self.key, keys)
    }

    pub fn is(&self, switches: &str) -> bool {
        self.sign == Sign::Bare && spells(self.key, switches)
    }

    /// The entries between commas, each once.
    pub fn list(&self) -> Vec<String> {
        let mut seen = std::collections::BTreeSet::new();
        let entries = self.value.split(',').map(unquoted);
        entries.filter(|it| !it.is_empty() && seen.insert(*it)).map(String::from).collect()
    }

    /// For names of accounts and QOS.
    pub fn lower_list(&self) -> Vec<String> {
        Word { value: &self.value.to_ascii_lowercase(), ..*self }.list()
    }
}

impl Display for Word<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.text)
    }
}

/// Whether `word` is one of `names`, in any case. `Acc[ounts]` may be cut anywhere after `Acc`.
pub fn spells(word: &str, names: &str) -> bool {
    names.split(' ').any(|name| {
        let (stem, rest) = name.split_once('[').unwrap_or((name, ""));
        let is_start = |text: &str, of: &str| {
            of.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text))
        };
        is_start(stem, word) && is_start(&word[stem.len()..], rest.trim_end_matches(']'))
    })
}

pub fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('\'').or_else(|| inside('"')).unwrap_or(text)
}

/// Splits a line where `is_gap` holds outside quotes, and ends it at a comment. A quote opens only
/// at the start of a word or a value, so that an apostrophe is text.
pub fn split(line: &str, is_gap: fn(char) -> bool) -> Result<Vec<&str>, String> {
    let (mut pieces, mut start, mut end) = (Vec::new(), 0, line.len());
    let (mut quote, mut last) = (None, ' ');
    for (at, character) in line.char_indices() {
        match (quote, character) {
            (Some(open), _) => quote = quote.filter(|_| character != open),
            (None, '\'' | '"') if " \t=,-".contains(last) || at == start => quote = Some(character),
            (None, '#') if last.is_whitespace() => {
                end = at;
                break;
            }
            (None, _) if is_gap(character) => {
                pieces.push(&line[start..at]);
                start = at + character.len_utf8();
            }
            _ => {}
        }
        last = character;
    }
    if let Some(quote) = quote {
        return Err(format!("a {quote} is not closed"));
    }
    pieces.push(&line[start..end]);
    Ok(pieces.into_iter().map(str::trim).filter(|piece| !piece.is_empty()).collect())
}

/// The conditions and the settings. Words before any `where` or `set` are conditions.
pub fn clauses<'a>(words: &[&'a str]) -> (Vec<Word<'a>>, Vec<Word<'a>>) {
    let (mut conditions, mut settings, mut is_setting) = (Vec::new(), Vec::new(), false);
    for word in words.iter().copied().map(Word::new) {
        if word.is("where set") {
            is_setting = word.is("set");
        } else if is_setting {
            settings.push(word);
        } else {
            conditions.push(word);
        }
    }
    (conditions, settings)
}

/// As most of Slurm's complaints here are: after a space, without the command's name.
pub fn complaint(message: impl Display) -> Exit {
    Exit::silent(1).and_bare(format_args!(" {message}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entity {
    Account,
    Association,
    Cluster,
    Coordinator,
    Qos,
    Tres,
    User,
}

impl Entity {
    pub fn named(word: &str) -> Option<Self> {
        let all = [
            ("Ac[counts] Acct", Self::Account),
            ("As[sociations]", Self::Association),
            ("Cl[usters]", Self::Cluster),
            ("Coo[rdinators]", Self::Coordinator),
            ("Q[os]", Self::Qos),
            ("Tre[s]", Self::Tres),
            ("U[sers]", Self::User),
        ];
        all.into_iter().find(|(names, _)| spells(word, names)).map(|(_, entity)| entity)
    }
}
