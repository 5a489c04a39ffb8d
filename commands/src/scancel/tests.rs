//! Tests of the filters, signals and exit statuses that command lines produce.

use muster_proto::v1::JobState;
use proptest::prelude::*;

use super::*;
use crate::views::builders::{ANY_VALUE, any_line, seeded};

fn parse(words: &[&str]) -> Result<ScancelSettings, Exit> {
    ScancelSettings::parse(&[NAME].iter().chain(words).map(OsString::from).collect::<Vec<_>>())
}

#[test]
fn ids_and_filters_mix() {
    let settings = parse(&["7,3", "-tpd", "5 7", "--job=a,b"]).unwrap();
    let states = vec![JobState::Pending.into(), JobState::SpecialExit.into()];
    assert_eq!(
        settings.filters(),
        [JobFilter { ids: vec![3, 5, 7], names: vec!["a,b".into()], states, ..Default::default() }]
    );
    assert_eq!(settings.filters_for(&[]), []);
}

#[test]
fn a_step_is_not_its_job() {
    let settings = parse(&["7.0,7.batch", "8"]).unwrap();
    assert_eq!(
        Vec::from_iter(settings.steps.iter().map(JobSelector::to_string)),
        ["7.0", "7.batch"]
    );
    assert_eq!(settings.jobs, [JobSelector::whole(8)]);
}

#[test]
fn tasks_do_not_name_their_whole_array() {
    let filter = parse(&["7_[1-3,9],8_*"]).unwrap().filters().remove(0);
    let ranges = muster_slurm::syntax::array::parse_indexes("1-3,9").unwrap().ranges();
    assert_eq!((filter.ids, filter.tasks[0].array, &filter.tasks[0].ranges), (vec![8], 7, &ranges));
}

#[test]
fn nothing_empty_selects_every_job() {
    for words in [
        &[][..],
        &["-b"],
        &["-w", ""],
        &["-w", ","],
        &["-u", ""],
        &["-t", ""],
        &["--me", ""],
        &["0"],
        &["7_"],
        &["7+"],
        &["7."],
    ] {
        assert_eq!(parse(words).unwrap_err().status, 1, "{words:?}");
    }
    assert_eq!(parse(&["-n", ""]).unwrap().filter.names, [""]);
}

#[test]
fn sigkill_cancels_unless_it_is_for_the_script() {
    let signal = |words: &[&str]| {
        parse(words).unwrap().signal().map(|signal| (signal.number, signal.scope()))
    };
    assert_eq!(signal(&["1", "-b"]), None);
    assert_eq!(signal(&["1", "-f", "-sKILL"]), None);
    assert_eq!(signal(&["1", "-b", "-s9"]), Some((9, Scope::Script)));
    assert_eq!(signal(&["1", "--signal", "USR2"]), Some((12, Scope::Steps)));
    assert_eq!(signal(&["1", "-fsTERM"]), Some((15, Scope::Everything)));
}

#[test]
fn refusals_give_slurms_statuses() {
    let report = |words: &[&str], code: Code| {
        let exit = parse(words).unwrap().report(
            Exit::silent(0),
            &JobRefusal { job: 1, code: code.into(), ..JobRefusal::default() },
        );
        (exit.status, !exit.text(NAME, false).is_empty())
    };
    assert_eq!(report(&["1"], Code::InvalidJobId), (0, false));
    assert_eq!(report(&["1", "-v"], Code::AlreadyEnded), (0, true));
    assert_eq!(report(&["1", "-sUSR1"], Code::AlreadyEnded), (1, true));
    assert_eq!(report(&["1", "-Q"], Code::AccessDenied), (210, true));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn ids_read_back(ids in prop::collection::btree_set(1..=u64::MAX, 1..9), separator in "[, ]") {
        let list = Vec::from_iter(ids.iter().map(u64::to_string)).join(&separator);
        prop_assert_eq!(parse(&[&list]).unwrap().filters().remove(0).ids, Vec::from_iter(ids));
    }

    #[test]
    fn no_words_come_to_a_filter_that_matches_every_job(
        line in any_line(command()),
        operand in prop::option::of(ANY_VALUE),
    ) {
        let words: Vec<_> = line.split_terminator('\t').chain(["--"]).chain(operand.as_deref()).collect();
        if let Ok(settings) = parse(&words) {
            prop_assert!(!settings.filters().contains(&JobFilter::default()));
        }
    }
}
