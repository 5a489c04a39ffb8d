//! The words of `scontrol`'s commands: keywords that may be shortened, and lines to split.

use crate::console::Exit;

/// A word, the fewest letters that stand for it, and its meaning.
pub type Keyword<T> = (&'static str, usize, T);

/// The first keyword that `word` stands for, in any letter case.
pub fn find<T: Copy>(keywords: &[Keyword<T>], word: &str) -> Option<(&'static str, T)> {
    let found = keywords.iter().find(|(keyword, fewest, _)| {
        let start = keyword.get(..word.len());
        word.len() >= *fewest && start.is_some_and(|start| start.eq_ignore_ascii_case(word))
    });
    found.map(|&(keyword, _, meaning)| (keyword, meaning))
}

pub fn too_few(keyword: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("too few arguments for keyword:{keyword}"))
}

pub fn too_many(keyword: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("too many arguments for keyword:{keyword}"))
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
