//! Tests of option parsing, variables and help, on a table of four options.

use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;

use super::*;
use crate::views::builders::seeded;

type Seen = Vec<String>;

fn note(seen: &mut Seen, value: OptionValue) -> Result<(), Exit> {
    seen.push(
        value
            .given
            .map_or(value.option.into(), |given| format!("{}={}", value.option, given.display())),
    );
    Ok(())
}

fn command(order: OperandOrder) -> CommandSyntax<Seen> {
    let options = vec![
        Opt::flag("hold").short('H').env(&["HOLD"]).does("Hold it", note),
        Opt::value("time", "LIMIT").short('t').env(&["TIME"]).does("Limit it", note),
        Opt::value("time-min", "LIMIT"),
        Opt::optional("nice", "N").short('k').does("Yield", note),
    ];
    CommandSyntax {
        name: "cmd",
        operands: "[FILE]",
        summary: "Does it.",
        order,
        misuse_status: 255,
        options,
    }
}

/// The options that were applied, then a bar, then the operands; or the first line of the error.
fn outcome(order: OperandOrder, line: &str) -> String {
    let mut seen = Seen::new();
    match command(order)
        .apply_words(&mut seen, &line.split(' ').map(OsString::from).collect::<Vec<_>>())
    {
        Ok(operands) => {
            format!("{} | {}", seen.join(" "), operands.join(OsStr::new(" ")).display())
        }
        Err(exit) => exit.text("cmd", false).lines().next().unwrap().into(),
    }
}

#[test]
fn words_are_read_as_getopt_long_reads_them() {
    let cases = [
        ("-Ht5 a -t -H --ho", "hold time=5 time=-H hold | a"),
        ("--time 1 --time= - -- -H", "time=1 time= | - -H"),
        ("--nice 5 -k6 -k --n=7", "nice nice=6 nice nice=7 | 5"),
        ("--tim=1", "cmd: option '--tim=1' is ambiguous; possibilities: '--time' '--time-min'"),
        ("--x=\x1b", "cmd: unrecognized option '--x=\\u{1b}'"),
        ("-Hx", "cmd: invalid option -- 'x'"),
        ("-t", "cmd: option requires an argument -- 't'"),
        ("--time", "cmd: option '--time' requires an argument"),
        ("--ho=1", "cmd: option '--hold' doesn't allow an argument"),
        ("--time-m=1", "cmd: error: --time-min is not supported"),
    ];
    for (line, expected) in cases {
        assert_eq!(outcome(OperandOrder::Permute, line), expected);
    }
    assert_eq!(outcome(OperandOrder::StopAtOperand, "-H a -t -- b"), "hold | a -t -- b");
}

#[test]
fn values_need_not_be_text() {
    let command = command(OperandOrder::Permute);
    let words = [OsString::from_vec(b"-t\xff".into())];
    assert!(
        matches!(command.scan(&words).next(), Some(Ok(ScannedWord::Option(_, Some(value)))) if value.as_encoded_bytes() == b"\xff")
    );
}

#[test]
fn variables_follow_slurms_rule_for_flags() {
    for (text, expected) in
        [("", "hold"), ("yes", "hold time=yes"), ("0", "time=0"), ("no", "time=no")]
    {
        let mut seen = Seen::new();
        command(OperandOrder::Permute).apply_variables(&mut seen, |_| Some(text.into())).unwrap();
        assert_eq!(seen.join(" "), expected);
    }
}

#[test]
fn help_comes_from_the_table() {
    let command = command(OperandOrder::Permute);
    assert_eq!(command.usage(), "Usage: cmd [--hold] [--time=LIMIT] [--nice[=N]] [FILE]\n");
    assert!(command.help().contains("  -t, --time=LIMIT                 Limit it\n"));
    assert!(command.help().ends_with("Not supported:\n  --time-min\n"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_spelling_gives_the_value_back(value in "\\PC{1,8}") {
        let spellings = [
            vec![format!("--time={value}")],
            vec![format!("-t{value}")],
            vec!["--time".into(), value.clone()],
            vec!["-t".into(), value.clone()],
        ];
        for words in spellings {
            let mut seen = Seen::new();
let words = Vec::from_iter(words.iter().map(OsString::from));
            prop_assert!(command(OperandOrder::Permute).apply_words(&mut seen, &words).unwrap().is_empty());
            prop_assert_eq!(seen, [format!("time={value}")]);
        }
    }

    #[test]
    fn any_words_are_scanned_to_their_end(
        line in prop::string::bytes_regex("( -| --|[ =Htk]|time|ni|é|(?-u:\\xff)){0,12}").unwrap(),
    ) {
        let words = line.split(|&byte| byte == b' ').map(|word| OsString::from_vec(word.into()));
        let command = command(OperandOrder::Permute);
let words = Vec::from_iter(words);
        let items = command.scan(&words).take_while(Result::is_ok);
        prop_assert!(items.take(line.len() + 2).count() <= line.len() + 1);
    }
}
