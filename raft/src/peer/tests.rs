//! What a peer sends is checked before openraft sees it.

use muster_proto::raft::{Append, EntryId, SentEntry, Vote};
use proptest::prelude::*;
use prost::Message;

use super::wire::{decode_append, encode_append};
use crate::ProductionRuntime;
use crate::entry::EntryContent;
use crate::tests::{cases, record};

fn append() -> Append {
    let EntryContent { content, attached, .. } = record("a").into();
    let attachments = attached.into_iter().flatten().collect();
    Append {
        vote: Some(Vote { term: 3, candidate: 1, elected: true }),
        previous: Some(EntryId { term: 2, index: 7 }),
        entries: vec![SentEntry { term: 3, content, attachments, erased: Vec::new() }],
        committed: Some(EntryId { term: 2, index: 6 }),
    }
}

fn refusal(spoil: impl FnOnce(&mut Append)) -> &'static str {
    let mut append = append();
    spoil(&mut append);
    decode_append::<ProductionRuntime>(append).unwrap_err()
}

#[test]
fn an_append_survives_the_round_trip() {
    let request = decode_append::<ProductionRuntime>(append()).unwrap();
    assert_eq!(request.entries[0].log_id.index, 8);
    assert_eq!(encode_append(request), append());
}

#[test]
fn an_entry_does_not_keep_the_message_that_it_came_in() {
    let message = bytes::Bytes::from(append().encode_to_vec());
    let request = decode_append::<ProductionRuntime>(Append::decode(message.clone()).unwrap());
    let mut proposed = record("a");
    proposed.attachments[0].bytes = message.slice(..1);
    let proposed = EntryContent::from(proposed);
    assert!(message.is_unique());
    assert!(request.is_ok() && proposed.has_its_attachments());
}

#[test]
fn an_impossible_append_is_refused_with_the_reason() {
    assert_eq!(refusal(|it| it.vote = None), "a vote is missing or out of range");
    assert_eq!(
        refusal(|it| it.vote.as_mut().unwrap().elected = false),
        "the sender has not been elected"
    );
    assert_eq!(
        refusal(|it| it.previous.as_mut().unwrap().index = u64::MAX),
        "an entry's id is out of range"
    );
    assert_eq!(refusal(|it| it.entries[0].term = 1), "the entries' terms are out of order");
    assert_eq!(refusal(|it| it.entries[0].term = 4), "the entries' terms are out of order");
    assert_eq!(
        refusal(|it| it.entries[0].attachments.clear()),
        "an entry came without its attachments"
    );
    assert_eq!(
        refusal(|it| it.entries[0].content = vec![3 << 3, 1].into()),
        "an entry is of an unknown kind"
    );
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn a_garbled_append_is_refused_or_whole(edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = append().encode_to_vec();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Ok(request)) = Append::decode(&bytes[..]).map(decode_append::<ProductionRuntime>) {
            prop_assert!(request.entries.iter().all(|entry| entry.payload.has_its_attachments()));
        }
    }
}
