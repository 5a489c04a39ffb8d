//! Layouts, sorts and styles, on a table of two fields.

use jiff::tz::{self, TimeZone};
use muster_client::visible::visible;
use proptest::prelude::*;

use super::*;
use crate::views::builders::{NOW, seeded, text};

type TestRow = (u64, &'static str);
type TestGetter = fn(&TestRow) -> CellValue<'static>;

static FIELDS: &[FormatField<TestGetter>] = &[
    FormatField { letter: Some('i'), names: "Id", heading: "ID", get: |row| row.0.into() },
    FormatField {
        letter: Some('n'),
        names: "Name Alias",
        heading: "NAME",
        get: |row| row.1.into(),
    },
];

fn shown(layout: Result<TableLayout<TestGetter>, FormatTooLarge>, row: TestRow) -> String {
    text(|page| page.row(&layout.unwrap(), |get| get(&row)))
}

fn sorted(list: &str, mut rows: Vec<TestRow>) -> Vec<u64> {
    SortOrder::parse(list, FIELDS).sort(&mut rows, |key, row| (key.field.get)(row));
    rows.iter().map(|row| row.0).collect()
}

#[test]
fn letters_pad_cut_and_keep_the_text_between() {
    for (format, expected) in [
        ("[%6n] [%.6n] [%2n] [%.n] end", "[héllo ] [ héllo] [hé] [héllo] end\n"),
        ("a%%i %", "a7 \n"),
        ("%all", "7|héllo\n"),
        ("%i %-5n %z", "7 %-5n %z\n"),
    ] {
        assert_eq!(shown(TableLayout::from_letters(format, FIELDS), (7, "héllo")), expected);
    }
    assert_eq!(TableLayout::from_letters("%-5n %z", FIELDS).unwrap().unknown, ["-", "z"]);
}

#[test]
fn names_are_twenty_wide_unless_they_have_a_colon() {
    for (format, expected) in [
        ("id,NAME:", format!("{:<20}x\n", 7)),
        ("id:.3|,alias:\x1f,", "  7|x\x1f\n".into()),
        ("bad,id:2", "7 \n".into()),
    ] {
        assert_eq!(shown(TableLayout::from_names(format, FIELDS), (7, "x")), expected);
    }
}

#[test]
fn formats_past_the_limits_are_refused() {
    let refusal = |format: &str| TableLayout::from_letters(format, FIELDS).err();
    assert_eq!(shown(TableLayout::from_letters("%65536i", FIELDS), (1, "")).len(), MOST_WIDTH + 1);
    assert_eq!(refusal("%65537i"), Some(FormatTooLarge::Width));
    assert_eq!(refusal("%99999999999999999999999i"), Some(FormatTooLarge::Width));
    assert_eq!(refusal(&"%all".repeat(MOST_COLUMNS)), Some(FormatTooLarge::Columns));
}

#[test]
fn sorts_go_by_type_and_keep_ties_in_order() {
    let rows = vec![(10, "b"), (9, "a"), (100, "b")];
    assert_eq!(sorted("i", rows.clone()), [9, 10, 100]);
    assert_eq!(sorted("-n", rows.clone()), [10, 100, 9]);
    assert_eq!(sorted("cluster,n-i", rows), [9, 100, 10]);
    assert!(CellValue::Compact(u64::MAX) < "UNLIMITED".into());
    let lists = [&["n2", "n3"][..], &["n4"], &["n10"], &[]].map(CellValue::hosts);
    assert!(lists.is_sorted());
}

#[test]
fn what_would_act_on_a_terminal_is_escaped() {
    assert_eq!(visible("naïve \\ 名".as_bytes()), "naïve \\ 名");
    assert_eq!(visible("a\n\x1b[2J\u{9b}\u{202e}".as_bytes()), r"a\n\u{1b}[2J\u{9b}\u{202e}");
    assert_eq!(visible(b"caf\xe9"), r"caf\xe9");
}

#[test]
fn times_follow_the_zone_and_the_time_format() {
    let written = |format: &str, days: i64| {
        let mut style = TimeStyle::new(TimeZone::fixed(tz::offset(2)));
        assert!(style.set_time_format(format));
        style.time(NOW + days * 86_400_000, NOW)
    };
    assert_eq!(written("standard", 0), "2026-12-25T15:01:40");
    assert_eq!(written("%s", 0), "1798203700");
    assert_eq!(written("%a %T", 0), "Fri 15:01:40");
    assert_eq!(
        [-400, -2, -1, 0, 1, 3, 7].map(|days| written("relative", days)),
        [
            "20 Nov 2025",
            "23 Dec 15:01",
            "Ystday 15:01",
            "15:01:40",
            "Tomorr 15:01",
            "Mon 15:01",
            "1 Jan 15:01"
        ]
    );
    assert!(!TimeStyle::new(TimeZone::UTC).set_time_format("bad"));
    assert_eq!(TimeStyle::new(TimeZone::UTC).date(NOW), "Fri Dec 25 13:01:40 2026");
}

#[test]
fn memory_is_written_in_the_units_asked_for() {
    let all = [
        MemoryUnits::Fitting,
        MemoryUnits::Original,
        MemoryUnits::fixed('k').unwrap(),
        MemoryUnits::fixed('G').unwrap(),
    ];
    assert_eq!(all.map(|units| units.mebibytes(2048)), ["2G", "2048M", "2097152K", "2G"]);
    assert_eq!(all.map(|units| units.bytes(77_967_360)), ["76140K", "77967360", "76140K", "0.07G"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_format_gives_one_bounded_line(format in "(%|%all|\\.|[0-9]{1,6}|[in,:-]|id|all|\\PC){0,30}") {
        let layouts = [TableLayout::from_letters(&format, FIELDS), TableLayout::from_names(&format, FIELDS)];
        for layout in layouts.into_iter().flatten() {
            let most = format.len() + layout.columns.len() * (MOST_WIDTH + 1) + 1;
            let line = shown(Ok(layout), (1, "a\nb"));
            prop_assert!(line.len() <= most);
            prop_assert_eq!(line.matches('\n').count(), 1);
        }
    }

    #[test]
    fn any_sort_list_keeps_every_row(list in "([in,#+-]|cluster|\\PC){0,40}") {
        let mut ids = sorted(&list, vec![(2, "a"), (3, "c"), (1, "c")]);
        ids.sort_unstable();
        prop_assert_eq!(ids, [1, 2, 3]);
    }

    #[test]
    fn any_bytes_come_out_inert(bytes: Vec<u8>) {
        let shown = visible(&bytes);
        prop_assert!(!shown.contains(char::is_control));
        prop_assert_eq!(visible(shown.as_bytes()), &*shown);
    }

    #[test]
    fn any_time_format_gives_a_bounded_text(format in "(%|[0-9]{1,4}|[_^#.:-]|[a-zA-Z]){0,30}", time: i64) {
        let mut style = TimeStyle::new(TimeZone::UTC);
        style.set_time_format(&format);
        prop_assert!([time, NOW].iter().all(|&time| style.time(time, NOW).len() < 8192));
    }
}
