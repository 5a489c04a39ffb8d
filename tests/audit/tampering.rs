//! `muster log verify` against every way of changing a log.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;

use muster_controller::audit::LogVerifier;
use muster_proto::v1::event::Kind;
use muster_proto::v1::verification::Result as Outcome;
use muster_proto::v1::{Batch, JobStarted};
use muster_raft::LogReader;

use crate::forgery::Forgery;
use crate::support::Cluster;
use crate::{offline, sample};

crate::tests! {
    Nothing: a_record_that_is_changed_dropped_inserted_or_moved_breaks_the_chain,
    Nothing: a_flipped_bit_is_found_in_any_byte,
    Nothing: a_missing_segment_is_found,
    Nothing: only_a_kept_head_exposes_a_rewritten_chain_or_a_cut_off_end,
    Nothing: a_rewritten_chain_must_still_keep_the_invariants,
    Nothing: heads_are_read_as_people_save_them_and_cannot_be_altered,
    Nothing: a_live_check_names_the_controller_whose_attachment_is_changed,
}

/// Returns what `muster log verify` complains of, if anything.
fn verify_with(log: &Path, options: &str) -> String {
    let ran = offline(log, &format!("muster log verify --from . {options}"));
    assert_eq!(ran.code, i32::from(!ran.err.is_empty()), "{ran:?}");
    ran.err.trim_start_matches("muster: error: ").to_owned()
}

fn verify(forgery: &Forgery) -> String {
    verify_with(forgery.write().path(), "")
}

fn verify_by_head(forgery: &Forgery) -> String {
    verify_with(forgery.write().path(), &format!("--head {:?}", sample(1).join("head.json")))
}

fn forged(forge: impl FnOnce(&mut Forgery)) -> Forgery {
    let mut forgery = Forgery::of_sample();
    forge(&mut forgery);
    forgery
}

fn events(batch: &mut Batch) -> impl Iterator<Item = &mut Kind> {
    batch.transactions.iter_mut().flat_map(|it| &mut it.events).flat_map(|it| &mut it.kind)
}

/// In the sample, job 2 fails at #9.
fn hide_the_failure(batch: &mut Batch) {
    let Some(Kind::JobEnded(ended)) = events(batch).next() else { panic!("{batch:?}") };
    ended.outcome.as_mut().unwrap().exit_code = 0;
}

fn a_record_that_is_changed_dropped_inserted_or_moved_breaks_the_chain() {
    assert_eq!(verify_by_head(&Forgery::of_sample()), "");
    let forgeries = [
        (9, forged(|it| it.change(9, hide_the_failure))),
        (20, forged(|it| drop(it.entries.remove(20)))),
        (21, forged(|it| it.entries.insert(21, it.entries[11].clone()))),
        (33, forged(|it| it.entries.swap(33, 34))),
    ];
    for (index, forgery) in forgeries {
        let said = verify(&forgery);
        let file = index / crate::forgery::ENTRIES_PER_SEGMENT + 1;
        assert!(
            said.starts_with(&format!("bad from #{index}, in ./{file:010}.log at offset ")),
            "{said}"
        );
        assert!(said.ends_with("the hash chain is broken"), "{said}");
    }
}

fn a_flipped_bit_is_found_in_any_byte() {
    let folder = tempfile::tempdir().unwrap();
    let is_sound = || {
        LogReader::folder(folder.path()).is_ok_and(|reader| {
            let verifier = LogVerifier {
                reader,
                packs: None,
                through: None,
                heads: Vec::new(),
                digests: <_>::default(),
            };
            matches!(
                verifier.run(|_, _| ControlFlow::Continue(()), |_| false).result,
                Some(Outcome::Sound(_))
            )
        })
    };
    let bytes = fs::read(sample(1).join("log/0000000001.log")).unwrap();
    let file = File::create(folder.path().join("0000000001.log")).unwrap();
    file.write_all_at(&bytes, 0).unwrap();
    for (place, byte) in (0..).zip(bytes) {
        file.write_all_at(&[byte ^ 1 << (place % 8)], place).unwrap();
        assert!(!is_sound(), "byte {place}");
        file.write_all_at(&[byte], place).unwrap();
    }
    assert!(is_sound());
}

fn a_missing_segment_is_found() {
    for (number, index) in [(1, 0), (2, 16), (3, 32)] {
        let folder = Forgery::of_sample().write();
        let name = format!("{number:010}.log");
        fs::remove_file(folder.path().join(&name)).unwrap();
        assert_eq!(
            verify_with(folder.path(), ""),
            format!("bad from #{index}, in ./{name} at offset 0: the file is missing")
        );
    }
}

fn only_a_kept_head_exposes_a_rewritten_chain_or_a_cut_off_end() {
    let rewritten = forged(|log| {
        log.change(9, hide_the_failure);
        log.rechain();
    });
    assert_eq!(verify(&rewritten), "");
    assert!(
        verify_by_head(&rewritten)
            .ends_with("signed, has another hash: the history up to there was rewritten")
    );

    let cut_off = forged(|it| it.entries.truncate(40));
    assert_eq!(verify(&cut_off), "");
    assert!(verify_by_head(&cut_off).starts_with("bad from #40: the log is cut off"));
}

fn a_rewritten_chain_must_still_keep_the_invariants() {
    fn start(batch: &mut Batch) -> &mut JobStarted {
        events(batch)
            .find_map(
                |event| if let Kind::JobStarted(started) = event { Some(started) } else { None },
            )
            .unwrap()
    }
    type Edit = fn(&mut Batch);
    let breaches: [(Edit, &str); 6] = [
        (
            |batch| start(batch).allocation.as_mut().unwrap().shares[0].cpus = vec![0],
            "job 2 is given what n1 does not have free",
        ),
        (
            |batch| start(batch).allocation.as_mut().unwrap().shares[0].memory_mib = 901,
            "job 2 is given what n1 does not have free",
        ),
        (
            |batch| start(batch).allocation.as_mut().unwrap().shares[0].node = "n9".into(),
            "job 2 starts on n9, which is not in service",
        ),
        (
            |it| start(it).attempt.as_mut().unwrap().job = 1,
            "an event does not fit the state of job 1",
        ),
        (
            |it| it.time_ms -= 60_000,
            "its batch is numbered or timed before the one that it follows",
        ),
        (
            |it| it.transactions.push(it.transactions[0].clone()),
            "a request that was answered is done again",
        ),
    ];
    for (breach, cause) in breaches {
        let said = verify(&forged(|log| {
            log.change(8, breach);
            log.rechain();
        }));
        assert!(said.starts_with("bad from #8, ") && said.ends_with(cause), "{said}");
    }
}

fn heads_are_read_as_people_save_them_and_cannot_be_altered() {
    let folder = Forgery::of_sample().write();
    let head = fs::read_to_string(sample(1).join("head.json")).unwrap();
    let verify = |text: String| {
        fs::write(folder.path().join("heads"), text).unwrap();
        verify_with(folder.path(), "--head heads")
    };
    assert_eq!(
        verify(format!("\u{feff}{}\r\n\r\n{}", head.replace(',', ",\r\n  "), head.trim())),
        ""
    );
    assert!(
        verify(head.replace("\"time_ms\":1", "\"time_ms\":2"))
            .ends_with("its signature does not fit what it says")
    );
    assert_eq!(verify(String::new()), "heads: it holds no head");
    assert!(verify(head[..50].into()).starts_with("heads: not what `muster log head` prints"));
}

fn a_live_check_names_the_controller_whose_attachment_is_changed() {
    let cluster = Cluster::start();
    cluster.sh("sbatch -W --wrap ': hush-script'; muster log head >head");
    let said = cluster.sh("muster log verify --head head");
    assert!(
        said.contains("4 sound, 0 erased") && said.contains("ctl1, ctl2, ctl3\nThe log is sound"),
        "{said}"
    );

    // Once the attachment's checksum is corrected, only the hash that names it can show the change.
    let pack = cluster.local.data("ctl2").join("attachments/0000000001.pack");
    let mut bytes = fs::read(&pack).unwrap();
    let script = 40 + 32;
    let body = 2 * 40 + 32;
    let length = u32::from_le_bytes(bytes[script + 32..][..4].try_into().unwrap()) as usize;
    bytes[body + length - 2] ^= 1;
    let crc = crc32fast::hash(&[&bytes[script..script + 36], &bytes[body..body + length]].concat());
    bytes[script + 36..body].copy_from_slice(&crc.to_le_bytes());
    fs::write(pack, bytes).unwrap();
    let ran = cluster.run("muster log verify");
    assert!(ran.code == 1 && ran.out.ends_with("ctl1, ctl3"), "{ran:?}");
    assert!(
        ran.err.contains("ctl2: bad from #") && ran.err.ends_with("not what its name says"),
        "{ran:?}"
    );
}
