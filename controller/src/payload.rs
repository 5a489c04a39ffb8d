//! Splits a payload into its three attachments, and joins them again. Each secret is in only one
//! attachment, so whatever the command line repeats of the environment or the script is erased with
//! that part.

use bytes::Bytes;
use muster_proto::v1::{Payload, Withheld};
use prost::Message;

/// Replaces the withheld end of a word.
const GAP: &[u8] = b"...";
/// The length of the shortest abbreviation of `--export` or `--wrap`, dashes included.
const SHORTEST_OPTION: usize = 4;
/// Only the last so many values of one option are withheld. This bounds how much a payload grows.
const MOST_WORDS: usize = 1024;

/// Returns the script, the environment and the invocation. Nothing is withheld in format 1, whose
/// readers do not know [`Withheld`].
pub fn split(payload: Payload, format: u32) -> [Bytes; 3] {
    // A slice would keep the whole request in memory for as long as the log caches its entry.
    let script = Bytes::copy_from_slice(&payload.script);
    let mut invocation = payload.invocation.unwrap_or_default();
    let mut of_environment = Withheld::default();
    let mut of_invocation = Withheld::default();
    let words = &mut invocation.command_line;
    if format > 1 {
        for (index, start) in values(words, b"--export") {
            let value = &words[index][start..];
            if let Some(equals) = value.iter().position(|byte| *byte == b'=') {
                let text = withhold(&mut words[index], start + equals + 1);
                of_environment.exported.insert(index as u32, text);
            }
        }
        for (index, start) in values(words, b"--wrap") {
            let value = &words[index][start..];
            let is_whole = !of_environment.exported.contains_key(&(index as u32));
            if is_whole && wrapped(&script, value.len()) == Some(value) {
                let text = withhold(&mut words[index], start);
                of_invocation.wrapped.insert(index as u32, text.len() as u32);
            }
        }
    }
    let environment = payload.environment.unwrap_or_default().encode_to_vec();
    [
        script,
        [environment, of_environment.encode_to_vec()].concat().into(),
        [invocation.encode_to_vec(), of_invocation.encode_to_vec()].concat().into(),
    ]
}

/// Rebuilds a payload from its attachments. An erased attachment is `None`.
pub fn join(
    [script, environment, invocation]: [Option<Bytes>; 3],
) -> Result<Payload, prost::DecodeError> {
    let withheld = |part: &Option<Bytes>| Withheld::decode(part.clone().unwrap_or_default());
    let exported = withheld(&environment)?.exported;
    let lengths = withheld(&invocation)?.wrapped;
    let mut payload = Payload {
        script: script.unwrap_or_default(),
        environment: environment.map(Message::decode).transpose()?,
        invocation: invocation.map(Message::decode).transpose()?,
    };
    let wraps = lengths
        .iter()
        .filter_map(|(index, length)| Some((index, wrapped(&payload.script, *length as usize)?)));
    for (index, text) in wraps.chain(exported.iter().map(|(index, text)| (index, &text[..]))) {
        let words = payload.invocation.as_mut().map(|invocation| &mut invocation.command_line);
        if let Some(word) = words.and_then(|words| words.get_mut(*index as usize))
            && let Some(kept) = word.strip_suffix(GAP)
        {
            *word = [kept, text].concat().into();
        }
    }
    Ok(payload)
}

/// Finds the values of `option`. Returns the index of each value's word, and the value's offset in
/// that word.
fn values(words: &[Bytes], option: &[u8]) -> Vec<(usize, usize)> {
    let is_option = |name: &[u8]| name.len() >= SHORTEST_OPTION && option.starts_with(name);
    let found = words.iter().enumerate().filter_map(|(index, word)| {
        match word.iter().position(|byte| *byte == b'=') {
            Some(equals) => is_option(&word[..equals]).then_some((index, equals + 1)),
            None => (is_option(word) && index + 1 < words.len()).then_some((index + 1, 0)),
        }
    });
    let mut found = Vec::from_iter(found.rev().take(MOST_WORDS));
    // In `--export --export=A=1`, both options have their value in the second word.
    found.dedup_by_key(|(index, _)| *index);
    found
}

/// Cuts a word at `from`, and returns the text that was cut off.
fn withhold(word: &mut Bytes, from: usize) -> Bytes {
    let text = word.split_off(from);
    *word = [&word[..], GAP].concat().into();
    text
}

fn wrapped(script: &[u8], length: usize) -> Option<&[u8]> {
    let text = script.strip_suffix(b"\n")?;
    text.get(text.len().checked_sub(length)?..)
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Environment, Invocation};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn payload(script: &str, words: &[&str]) -> Payload {
        let command_line = words.iter().map(|word| word.to_string().into()).collect();
        Payload {
            script: format!("#!/bin/sh\n{script}\n").into(),
            environment: Some(Environment { umask: 0o22, ..Environment::default() }),
            invocation: Some(Invocation { command_line, ..Invocation::default() }),
        }
    }

    fn line_without(erased: usize, format: u32, words: &[&str]) -> String {
        let mut parts = split(payload("run", words), format).map(Some);
        parts[erased] = None;
        let words = join(parts).unwrap().invocation.unwrap().command_line;
        String::from_utf8(words.join(&b' ')).unwrap()
    }

    #[test]
    fn a_command_line_loses_what_it_repeats_of_an_erased_part() {
        let words = ["sbatch", "--export=ALL,A=1,B=2", "--exp", "C=3", "--export=D", "--wrap=run"];
        assert_eq!(
            line_without(1, 2, &words),
            "sbatch --export=ALL,A=... --exp C=... --export=D --wrap=run"
        );
        assert_eq!(line_without(0, 2, &words), words.join(" ").replace("=run", "=..."));
        assert_eq!(line_without(1, 1, &words), words.join(" "));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_payload_with_all_its_parts_is_as_it_was(
            words in prop::collection::vec("(--export|--wrap|--wr|A)?(=(A|run|\\.\\.\\.)?){0,2}", 0..6),
            script: prop::sample::Index,
        ) {
            let words = Vec::from_iter(words.iter().map(String::as_str));
            let script = *script.get(&[&words[..], &["run"]].concat());
            let payload = payload(script, &words);
            prop_assert_eq!(join(split(payload.clone(), 2).map(Some)).unwrap(), payload);
        }
    }
}
