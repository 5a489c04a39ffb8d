//! The file of `srun --multi-prog`, whose lines are `RANKS PROGRAM [ARGUMENT]...`.

use std::ops::RangeInclusive;

use super::number;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("Line {line} of configuration file invalid: {why}")]
    Line { line: usize, why: &'static str },
    #[error("Configuration file invalid, no record for task id {0}")]
    Missing(u32),
    #[error("Configuration file invalid, duplicate record for task {0}")]
    Duplicate(u32),
    #[error("Configuration file invalid, invalid task id {0}")]
    Beyond(u32),
}

#[derive(Clone, Copy, Debug)]
enum WordPiece {
    Byte(u8),
    /// `%t`
    Rank,
    /// `%o`: the rank's position among the ranks of its line.
    Offset,
}

#[derive(Clone, Debug)]
struct ProgramLine {
    /// `None` for `*`, which takes the ranks that no earlier line has.
    ranks: Option<Vec<RangeInclusive<u32>>>,
    words: Vec<Vec<WordPiece>>,
}

/// A parsed `--multi-prog` file.
#[derive(Clone, Debug)]
pub struct MultiProgFile(Vec<ProgramLine>);

impl MultiProgFile {
    pub fn parse(text: &[u8]) -> Result<Self, Error> {
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let mut lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end).zip(1..);
        let mut rules = Vec::new();
        while let Some((first, line)) = lines.next() {
            let mut whole = first.trim_ascii_start().to_vec();
            if whole.is_empty() || whole.starts_with(b"#") {
                continue;
            }
            let mut last = first;
            while last.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1 {
                whole.pop();
                last = lines.next().map_or(&[], |(next, _)| next);
                whole.extend(last);
            }
            rules.push(rule(&whole).map_err(|why| Error::Line { line, why })?);
        }
        Ok(Self(rules))
    }

    /// One more than the highest rank that is named, which is the count of tasks if none is given.
    pub fn tasks(&self) -> u32 {
        self.ranges().map(|range| range.end().saturating_add(1)).max().unwrap_or(1)
    }

    /// Checks that each of `tasks` tasks has exactly one command.
    pub fn check(&self, tasks: u32) -> Result<(), Error> {
        let mut ranges: Vec<_> = self.ranges().collect();
        ranges.sort_by_key(|range| range.start());
        let mut next = 0;
        let mut missing = None;
        for range in ranges {
            if *range.end() >= tasks {
                return Err(Error::Beyond(*range.end()));
            } else if *range.start() < next {
                return Err(Error::Duplicate(*range.start()));
            }
            missing = missing.or((*range.start() > next).then_some(next));
            next = range.end() + 1;
        }
        let has_rest = self.0.iter().any(|rule| rule.ranks.is_none());
        let missing = missing.or((next < tasks).then_some(next)).filter(|_| !has_rest);
        missing.map_or(Ok(()), |rank| Err(Error::Missing(rank)))
    }

    /// The program and arguments of the first line that has `rank`.
    pub fn command(&self, rank: u32) -> Option<Vec<Vec<u8>>> {
        let (rule, offset) = self.0.iter().find_map(|rule| Some((rule, rule.offset(rank)?)))?;
        let expand = |piece: &WordPiece| match *piece {
            WordPiece::Byte(byte) => vec![byte],
            WordPiece::Rank => rank.to_string().into_bytes(),
            WordPiece::Offset => offset.to_string().into_bytes(),
        };
        Some(rule.words.iter().map(|word| word.iter().flat_map(expand).collect()).collect())
    }

    fn ranges(&self) -> impl Iterator<Item = &RangeInclusive<u32>> {
        self.0.iter().flat_map(|rule| rule.ranks.iter().flatten())
    }
}

impl ProgramLine {
    fn offset(&self, rank: u32) -> Option<u64> {
        let Some(ranges) = &self.ranks else { return Some(rank.into()) };
        let at = ranges.iter().position(|range| range.contains(&rank))?;
        let before = ranges[..at].iter().map(|range| u64::from(range.end() - range.start()) + 1);
        Some(before.sum::<u64>() + u64::from(rank - ranges[at].start()))
    }
}

fn rule(line: &[u8]) -> Result<ProgramLine, &'static str> {
    let (ranks, command) =
        line.split_at(line.iter().take_while(|byte| !byte.is_ascii_whitespace()).count());
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    };
    let list = || str::from_utf8(ranks).ok()?.split(',').map(range).collect::<Option<_>>();
    let ranks = match ranks {
        b"*" => None,
        _ => Some(list().ok_or("expected ranks such as 0,2-5 or *")?),
    };
    let words = words(command)?;
    if words.is_empty() { Err("it names no program") } else { Ok(ProgramLine { ranks, words }) }
}

/// Splits a command into words. A backslash quotes the next byte, and single quotes quote all that
/// is between them.
fn words(text: &[u8]) -> Result<Vec<Vec<WordPiece>>, &'static str> {
    let mut bytes = text.iter().copied().peekable();
    let mut words = Vec::new();
    let mut word = None::<Vec<WordPiece>>;
    while let Some(byte) = bytes.next() {
        if byte.is_ascii_whitespace() {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match byte {
            b'\\' => word.extend(bytes.next().map(WordPiece::Byte)),
            b'\'' => {
                word.extend(
                    std::iter::from_fn(|| bytes.next_if(|&next| next != b'\''))
                        .map(WordPiece::Byte),
                );
                bytes.next().ok_or("a quote is not closed")?;
            }
            b'%' if bytes.next_if_eq(&b't').is_some() => word.push(WordPiece::Rank),
            b'%' if bytes.next_if_eq(&b'o').is_some() => word.push(WordPiece::Offset),
            _ => word.push(WordPiece::Byte(byte)),
        }
    }
    words.extend(word);
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(text: &str, rank: u32) -> String {
        let words = MultiProgFile::parse(text.as_bytes()).unwrap().command(rank).unwrap();
        String::from_utf8(words.join(&b'|')).unwrap()
    }

    #[test]
    fn ranks_get_their_line_with_its_symbols_filled_in() {
        let text = "\u{feff}# ranks\r\n4-6 host\r\n\r\n1,7 echo t:%t o:%o\r\n* a \\\r\n b%o";
        let commands = [5, 7, 2].map(|rank| command(text, rank));
        assert_eq!(commands, ["host", "echo|t:7|o:1", "a|b2"]);
        assert_eq!(command(r"0 sh -c 'echo %t' a\ b '' 5%", 0), "sh|-c|echo %t|a b||5%");
    }

    #[test]
    fn every_task_needs_exactly_one_line() {
        let check = |text: &str, tasks| MultiProgFile::parse(text.as_bytes())?.check(tasks);
        assert_eq!(check("0 a\n2-3 b\n1 c", 4), Ok(()));
        assert_eq!(check("1 a\n* b", 9), Ok(()));
        assert_eq!(check("0 a\n2 b", 3), Err(Error::Missing(1)));
        assert_eq!(check("0-1 a\n1 b", 2), Err(Error::Duplicate(1)));
        assert_eq!(check("0-4294967295 a", 2), Err(Error::Beyond(u32::MAX)));
        for bad in ["\n0", "\n2-1 a", "\nx a", "\n0 'a"] {
            assert!(matches!(check(bad, 1), Err(Error::Line { line: 2, .. })), "{bad}");
        }
    }
}
