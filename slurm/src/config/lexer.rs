//! Splits a configuration file into lines, and a line into `KEY=VALUE` pairs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const SOCKET_KEY: &str = "MusterSocket";

pub type KeyValue<'a> = (&'a str, &'a [u8]);

/// Yields the lines that are not blank, each with the number of its first physical line. Comments
/// are removed, and continued lines are joined. A comment may be in any encoding.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, Vec<u8>)> {
    let physical = text.split(|&byte| byte == b'\n');
    let physical = physical
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    let mut physical = (1..).zip(physical);
    let joined = std::iter::from_fn(move || {
        let (number, mut part) = physical.next()?;
        let mut line = Vec::new();
        while append(&mut line, part)
            && let Some((_, next)) = physical.next()
        {
            part = next;
        }
        Some((number, line))
    });
    joined.filter(|(_, line)| !line.trim_ascii().is_empty())
}

/// Adds `part` to `line` up to its comment, and tells whether the line is continued.
fn append(line: &mut Vec<u8>, part: &[u8]) -> bool {
    // Any line may have a byte-order mark, since files get joined with `cat`.
    let mut rest = part.strip_prefix("\u{feff}".as_bytes()).unwrap_or(part);
    loop {
        rest = match rest {
            [] | [b'#', ..] => return false,
            [b'\\', escaped @ (b'#' | b'\\'), after @ ..] => {
                line.push(*escaped);
                after
            }
            [b'\\', after @ ..] if matches!(after.trim_ascii_start(), [] | [b'#', ..]) => {
                return true;
            }
            // These bytes are a no-break space, which comes with text pasted from a web page.
            [0xc2, 0xa0, after @ ..] => {
                line.push(b' ');
                after
            }
            [byte, after @ ..] => {
                line.push(*byte);
                after
            }
        }
    }
}

/// The file that an `Include` line names.
pub fn include(line: &[u8]) -> Option<&[u8]> {
    let (word, rest) = split_word(line.trim_ascii());
    let name = rest.trim_ascii();
    let unquoted = name.strip_prefix(b"\"").and_then(|name| name.strip_suffix(b"\""));
    word.eq_ignore_ascii_case(b"Include").then_some(unquoted.unwrap_or(name))
}

pub fn pairs(line: &[u8]) -> Result<Vec<KeyValue<'_>>, String> {
    let mut pairs = Vec::new();
    let mut rest = line.trim_ascii_start();
    while !rest.is_empty() {
        let is_of_key = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let (key, after) = rest.split_at(rest.iter().take_while(is_of_key).count());
        let key = str::from_utf8(key).unwrap_or_default();
        let Some(text) = after.trim_ascii_start().strip_prefix(b"=").filter(|_| !key.is_empty())
        else {
            return Err(format!(
                "expected KEY=VALUE, found {:?}",
                String::from_utf8_lossy(split_word(rest).0)
            ));
        };
        let (value, after) = match text.trim_ascii_start() {
            [b'"', quoted @ ..] => {
                let end = quoted.iter().position(|&byte| byte == b'"');
                let end = end.ok_or_else(|| format!("the quote after {key}= is not closed"))?;
                (&quoted[..end], &quoted[end + 1..])
            }
            // `Nodes= State=UP` is two pairs, and `Key = a=b` is one.
            next if after.starts_with(b"=") && split_word(next).0.contains(&b'=') => {
                split_word(text)
            }
            next => split_word(next),
        };
        pairs.push((key, value));
        rest = after.trim_ascii_start();
    }
    Ok(pairs)
}

fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

/// Resolves a relative file name against the folder of the main file.
pub fn beside(main: &Path, name: &[u8]) -> PathBuf {
    main.with_file_name(OsStr::from_bytes(name))
}

/// Finds the value of `MusterSocket` in `text`, the contents of the file at `path`. Every command
/// calls this, so no other key is parsed.
pub fn socket(path: &Path, text: &[u8]) -> Option<PathBuf> {
    let sockets = lines(text).filter_map(|(_, line)| {
        line.trim_ascii_start()
            .get(..SOCKET_KEY.len())
            .filter(|key| key.eq_ignore_ascii_case(SOCKET_KEY.as_bytes()))?;
        Some(beside(path, pairs(&line).ok()?.first()?.1))
    });
    sockets.last()
}
