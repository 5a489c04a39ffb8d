//! The words of a request: `KEY=VALUE`, `KEY+=VALUE`, bare names, and `where` and `set` between
//! them.

use std::fmt::{self, Display};

use muster_client::console::Exit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AssignmentSign {
    /// A word without `=` is a name or a switch, and its value is the word itself.
    Bare,
    Is,
    Plus,
    Minus,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestWord<'a> {
    text: &'a str,
    pub key: &'a str,
    pub sign: AssignmentSign,
    pub value: &'a str,
}

impl<'a> RequestWord<'a> {
    pub fn new(text: &'a str) -> Self {
        let Some((key, value)) = text.split_once('=') else {
            return Self { text, key: text, sign: AssignmentSign::Bare, value: unquoted(text) };
        };
        let (key, sign) = match (key.strip_suffix('+'), key.strip_suffix('-')) {
            (Some(key), _) => (key, AssignmentSign::Plus),
            (_, Some(key)) => (key, AssignmentSign::Minus),
            _ => (key, AssignmentSign::Is),
        };
        Self { text, key: key.trim(), sign, value: unquoted(value) }
    }

    /// Whether the word assigns a value to one of these keys.
    pub fn has(&self, keys: &str) -> bool {
        self.sign != AssignmentSign::Bare && matches_keyword(self.key, keys)
    }

    pub fn is(&self, switches: &str) -> bool {
        self.sign == AssignmentSign::Bare && matches_keyword(self.key, switches)
    }

    /// The comma-separated entries, without repeats.
    pub fn list(&self) -> Vec<String> {
        let mut seen = std::collections::BTreeSet::new();
        let entries = self.value.split(',').map(unquoted);
        entries.filter(|entry| !entry.is_empty() && seen.insert(*entry)).map(String::from).collect()
    }

    /// The entries in lower case, for names of accounts and QOS.
    pub fn lower_list(&self) -> Vec<String> {
        RequestWord { value: &self.value.to_ascii_lowercase(), ..*self }.list()
    }
}

impl Display for RequestWord<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.text)
    }
}

/// Whether `word` is one of `names`, in any case. `Acc[ounts]` may be cut anywhere after `Acc`.
pub fn matches_keyword(word: &str, names: &str) -> bool {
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
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut end = line.len();
    let mut quote = None;
    let mut last = ' ';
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
pub fn clauses<'a>(words: &[&'a str]) -> (Vec<RequestWord<'a>>, Vec<RequestWord<'a>>) {
    let mut conditions = Vec::new();
    let mut settings = Vec::new();
    let mut is_setting = false;
    for word in words.iter().copied().map(RequestWord::new) {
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

/// An error in the form that Slurm's `sacctmgr` mostly uses: after a space, and without the
/// command's name.
pub fn complaint(message: impl Display) -> Exit {
    Exit::silent(1).and_bare(format_args!(" {message}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SacctmgrEntity {
    Account,
    Association,
    Cluster,
    Coordinator,
    Problem,
    Qos,
    Tres,
    User,
    Wckey,
}

impl SacctmgrEntity {
    pub fn named(word: &str) -> Option<Self> {
        let all = [
            ("Ac[counts] Acct", Self::Account),
            ("As[sociations]", Self::Association),
            ("Cl[usters]", Self::Cluster),
            ("Coo[rdinators]", Self::Coordinator),
            ("P[roblems]", Self::Problem),
            ("W[CKeys]", Self::Wckey),
            ("Q[os]", Self::Qos),
            ("Tre[s]", Self::Tres),
            ("U[sers]", Self::User),
        ];
        all.into_iter().find(|(names, _)| matches_keyword(word, names)).map(|(_, entity)| entity)
    }
}
