//! Tests of the parsers and formatters of single values.

use std::collections::BTreeSet;

use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use muster_proto::v1::GpuGroup;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::hostlist::HostlistError;
use super::moment::Direction::{self, Future, Past};
use super::*;
use crate::limits::PATH_BYTES;
use crate::tasks::TaskSet;
use crate::units::{JobId, Mib, Minutes, Time};

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

const FIELDS: filename::PatternValues =
    filename::PatternValues { job: JobId(128), task: None, name: "fit", user: "ada", node: "n1" };

/// The day before the clocks go forward.
fn now() -> ZonedDateTime {
    let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    zone.to_zoned_datetime(jiff::civil::date(2030, 3, 30).at(13, 0, 0, 0)).unwrap()
}

fn moment_of(text: &str, direction: Direction) -> Option<String> {
    moment::parse(text, &now(), direction).ok().map(|time| moment::format(time, now().time_zone()))
}

#[test]
fn host_lists_expand() {
    let expanded = |list| hostlist::expand(list).map(|hosts| hosts.join(" "));
    assert_eq!(expanded("n[1-2,7],gpu[09-10] login").unwrap(), "n1 n2 n7 gpu09 gpu10 login");
    assert_eq!(expanded("r[1-2]c[9-10]-ib").unwrap(), "r1c9-ib r1c10-ib r2c9-ib r2c10-ib");
    assert_eq!(expanded("").unwrap(), "");
    for list in
        ["n[1-999999999999]", "n[0-18446744073709551615]", "a[1-300]b[1-300]", "a[1-65536],b"]
    {
        assert_eq!(expanded(list), Err(HostlistError::TooMany));
    }
    for list in ["n[1-", "n1]", "n[]", "n[2-1]", "n[a]", "n[[1]]", "n[+1]", &"n[1]".repeat(200)] {
        assert!(expanded(list).is_err(), "{list}");
    }
}

#[test]
fn host_lists_fold_and_sort() {
    let folded = |names: &str| hostlist::fold(names.split(' '));
    assert_eq!(folded("n1 n2 n3 n7 gpu09 gpu10 login"), "n[1-3,7],gpu[09-10],login");
    assert_eq!(folded("n3 n1 n2"), "n[3,1-2]");
    assert_eq!(folded("n9 n10 n011 m1"), "n[9-10,011],m1");
    let mut names = ["n10", "r10c1", "n2", "login", "r2c1", "n"].map(String::from);
    hostlist::sort(&mut names);
    assert_eq!(names, ["login", "n", "n2", "n10", "r2c1", "r10c1"]);
}

#[test]
fn durations() {
    for (text, minutes) in
        [("90", 90), ("2:30", 3), ("1:02:03", 63), ("1-12", 2160), ("0-00:05", 5), ("0", 0)]
    {
        assert_eq!(duration::parse_limit(text), Ok(Minutes(minutes)));
    }
    assert_eq!(duration::parse_limit("infinite"), Ok(Minutes::UNLIMITED));
    for text in ["", "1h", "1:2:3:4", "1-2-3", "+5", "4294967295", "9999999-0"] {
        assert!(duration::parse_limit(text).is_err(), "{text}");
    }
    assert_eq!([300, 5400, 93_780].map(duration::compact), ["5:00", "1:30:00", "1-02:03:00"]);
    assert_eq!(duration::padded(300), "00:05:00");
}

#[test]
fn moments() {
    let cases = [
        ("2036-01-02T03:04:05", Future, "2036-01-02T03:04:05"),
        ("2036-01-02", Past, "2036-01-02T00:00:00"),
        ("now+1day", Future, "2030-03-31T14:00:00"),
        ("now-90", Past, "2030-03-30T12:58:30"),
        ("NOW + 2 hours", Future, "2030-03-30T15:00:00"),
        ("teatime", Future, "2030-03-30T16:00:00"),
        ("noon", Future, "2030-03-31T12:00:00"),
        ("midnight", Past, "2030-03-30T00:00:00"),
        ("4:30 PM", Future, "2030-03-30T16:30:00"),
        ("12:15am", Past, "2030-03-30T00:15:00"),
        ("noon tomorrow", Past, "2030-03-31T12:00:00"),
        ("today", Future, "2030-03-30T00:00:00"),
        ("01/15-08:00", Future, "2031-01-15T08:00:00"),
        ("12.24", Past, "2029-12-24T00:00:00"),
        ("070431", Past, "2031-07-04T00:00:00"),
        ("0704-10:00", Future, "2030-07-04T10:00:00"),
    ];
    for (text, direction, expected) in cases {
        assert_eq!(moment_of(text, direction).as_deref(), Some(expected), "{text}");
    }
    for text in [
        "",
        "sometime",
        "25:00",
        "2030-02-30",
        "now+1fortnight",
        "now+99999999999999weeks",
        "7",
        "noon 1:00",
    ] {
        assert_eq!(moment_of(text, Future), None, "{text}");
    }
}

#[test]
fn sizes() {
    for (text, mib) in [("500", 500), ("4GB", 4096), ("8g", 8192), ("2049K", 3), ("1T", 1 << 20)] {
        assert_eq!(size::parse(text), Ok(Mib(mib)));
    }
    for text in ["", "lots", "1.5G", "-1", "1P", "99999999999999999T"] {
        assert!(size::parse(text).is_err(), "{text}");
    }
    let formatted =
        [0, 500, 512, 1536, 2000, 4096, 64_000, 1 << 20].map(|mib| size::format(Mib(mib)));
    assert_eq!(formatted, ["0", "500M", "512M", "1.50G", "2000M", "4G", "62.50G", "1T"]);
}

#[test]
fn signals_mail_and_limits() {
    let signals =
        ["USR1", "sigterm", "9", "SYS", "0", "65", "SIG9"].map(|text| signal::parse(text).ok());
    assert_eq!(signals, [Some(10), Some(15), Some(9), Some(31), None, None, None]);
    let mail = |text| mail::parse(text).map(|types| mail::format(types.into_iter()));
    assert_eq!(mail("end,begin,END").unwrap(), "BEGIN,END");
    assert_eq!(mail("all").unwrap(), "INVALID_DEPEND,BEGIN,END,FAIL,REQUEUE,STAGE_OUT");
    assert_eq!(mail("END,NONE").unwrap(), "NONE");
    assert!(mail("END,soon").is_err());
    assert_eq!(rlimit::parse("stack,CORE").unwrap(), ["CORE", "STACK"]);
    assert!(rlimit::parse("CORES").is_err());
}

#[test]
fn generic_resources() {
    let parsed =
        gres::parse("gpu,gpu:2,gres:gpu:2080ti:3,gpu:a100,bandwidth:lustre:no_consume:4K").unwrap();
    let parsed: Vec<_> = parsed.iter().map(|gres| (gres.model, gres.count)).collect();
    assert_eq!(parsed, [("", 1), ("", 2), ("2080ti", 3), ("a100", 1), ("lustre", 4096)]);
    for text in
        ["gpu:", ":1", "gpu:x:y", "gpu:-1", "gpu,,gpu", "gpu:a:b:1", "gpu:99999999999999999999"]
    {
        assert!(gres::parse(text).is_err(), "{text}");
    }
}

#[test]
fn file_names() {
    let expanded =
        |pattern: &str| String::from_utf8(filename::expand(pattern.as_bytes(), &FIELDS)).unwrap();
    assert_eq!(expanded("%j_%A_%J_%5j_%20j_%5x_%u_%N"), "128_128_128_00128_0000000128_fit_ada_n1");
    assert_eq!(expanded("%a_%s_%n_%3t_100%%_%z_%"), "4294967294_batch_0_000_100%_%z_%");
    assert_eq!(expanded(r"g\_%j\\x"), r"g_%j\x");
    assert!(expanded(&"%10j".repeat(1000)).len() < PATH_BYTES + 20);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn folded_hosts_expand_to_themselves(names in prop::collection::vec("(n|r1c|)[019]{1,3}|n|n9{18,21}", 0..30)) {
        prop_assert_eq!(hostlist::expand(&hostlist::fold(&names)), Ok(names));
    }

    #[test]
    fn printed_values_read_back(minutes in 0..u32::MAX, mib in 0..1u64 << 24, second in 0..200_000_000_000i64, count: u32) {
        for print in [duration::compact, duration::padded] {
            prop_assert_eq!(duration::parse_limit(&print(u64::from(minutes) * 60)), Ok(Minutes(minutes)));
        }
        let printed = size::format(Mib(mib));
        prop_assert!(printed.contains(".50") || size::parse(&printed) == Ok(Mib(mib)));
        let time = Time(second * 1000);
        let now = now().with_time_zone(TimeZone::UTC);
        prop_assert_eq!(moment::parse(&moment::format(time, &TimeZone::UTC), &now, Past), Ok(time));
        let printed = gres::format_node(&[GpuGroup { model: "a100".into(), count }]);
        prop_assert_eq!(gres::parse(&printed), Ok(vec![gres::Gres { name: "gpu", model: "a100", count: count.into(), is_shared: false }]));
    }

    #[test]
    fn no_text_panics(text in "(now|uts|gpu|SIG|pm|[0-9]{1,4}|9{19}|[\\[\\]%\\\\:,./+TGé€ -]){0,9}") {
        let _ = (duration::parse_limit(&text), size::parse(&text), signal::parse(&text), mail::parse(&text));
        let _ = (gres::parse(&text), gres::parse_gpus(&text), rlimit::parse(&text));
        let _ = (moment_of(&text, Past), moment_of(&text, Future), filename::expand(text.as_bytes(), &FIELDS));
        prop_assert!(hostlist::expand(&text).map_or(0, |hosts| hosts.len()) <= crate::limits::HOSTLIST_HOSTS);
    }

    #[test]
    fn lists_and_signals_read_back(
        types in prop::collection::vec(prop::sample::select(mail::parse("ALL,TIME_LIMIT,TIME_LIMIT_90,ARRAY_TASKS").unwrap()), 0..6),
        limits in prop::sample::subsequence(&rlimit::NAMES, 1..10),
        signal in 1..=signal::MOST,
    ) {
        let printed = mail::format(types.iter().copied());
        prop_assert_eq!(mail::parse(&printed), Ok(Vec::from_iter(BTreeSet::from_iter(types))));
        prop_assert_eq!(rlimit::parse(&limits.join(",")), Ok(limits));
        prop_assert_eq!(signal::parse(&signal.to_string()), Ok(signal));
    }

    #[test]
    fn escaped_file_names_expand_to_themselves(name in "[%jx5/é]{0,12}") {
        prop_assert_eq!(filename::expand(name.replace('%', "%%").as_bytes(), &FIELDS), name.as_bytes());
    }

    #[test]
    fn any_file_name_pattern_gives_a_bounded_name(piece in "(%[0-9]{0,21}[jxuNat%]?|é){1,6}", times in 1..2000usize) {
        prop_assert!(filename::expand(piece.repeat(times).as_bytes(), &FIELDS).len() < PATH_BYTES + 20);
    }

    #[test]
    fn any_ranges_are_refused_or_bounded(list in "(,?n?\\[[01]{1,2}-([19]{1,2}|9{19,20})(,7)?\\]){1,4}") {
        if let Ok(hosts) = hostlist::expand(&list) {
            prop_assert!(hosts.len() <= crate::limits::HOSTLIST_HOSTS);
            prop_assert!(!hosts.iter().any(|host| host.contains(['[', ']', ','])));
        }
    }
}

#[test]
fn array_indexes_are_shown_as_slurm_shows_them() {
    let shown = |text| array::parse(text).map(|(tasks, most)| (array::format(&tasks), most));
    assert_eq!(shown("0-12:4%2"), Ok(("0,4,8,12".into(), 2)));
    assert_eq!(shown("[7,1-3,2,10-11]"), Ok(("1-3,7,10-11".into(), 0)));
    assert_eq!(shown("1-100:3"), Ok(("1-100:3".into(), 0)));
    assert_eq!(array::parse_id("12_[1-2%5]"), Ok((JobId(12), Some([1, 2].into_iter().collect()))));
    assert!(["", "4000001", "0-4000000,0-9", "-1", "1,"].iter().all(|text| shown(text).is_err()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn task_sets_are_sets_and_read_back(
        [a, b] in prop::array::uniform2(prop::collection::btree_set(0..200u32, 1..90)),
    ) {
        let [mut tasks, other] = [&a, &b].map(|set| TaskSet::from_iter(set.iter().copied()));
        prop_assert_eq!(TaskSet::from_ranges(&tasks.ranges()), Some(tasks.clone()));
        prop_assert_eq!(array::parse_indexes(&array::format(&tasks)), Ok(tasks.clone()));
        prop_assert_eq!((tasks.first(), tasks.last()), (a.first().copied(), a.last().copied()));
        prop_assert!(tasks.common(&other).eq(a.intersection(&b).copied()));
        tasks.remove(&other);
        prop_assert!(tasks.iter().eq(a.difference(&b).copied()));
        tasks.add(&other);
        prop_assert_eq!(tasks.len() as usize, a.union(&b).count());
    }

    #[test]
    fn dependencies_read_back(text in "(singleton|after:[1-9](_[0-9])?\\+[1-9]|after(any|ok|notok|corr):[1-9]{1,9}(_[0-9])?)") {
        let conditions = dependency::parse(&format!("{text}?{text}")).unwrap().conditions;
        prop_assert_eq!(Vec::from_iter(conditions.iter().map(|it| dependency::format(it, false))), [&*text; 2]);
    }

    #[test]
    fn no_list_or_expression_panics(text in "(after|ok|singleton|B|[0-9]{1,3}|9{20}|[a\\[\\]()&|*%:,?_+@é -]){0,12}") {
        let _ = (array::parse(&text), array::parse_id(&text), dependency::parse(&text));
        let _ = (constraint::parse(&text), gres::parse_licenses(&text), signal::parse_warning(&text));
        prop_assert!(constraint::parse(&["(".repeat(500), text].concat()).is_err());
    }
}
