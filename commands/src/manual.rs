//! Writes `docs/options.md` from the commands' tables, and checks that it is current.

use std::collections::{BTreeMap, BTreeSet};

use crate::options::{CommandSyntax, OptionAction};
use crate::table::FormatField;
use crate::*;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/options.md");
const PREFACE: &str = "# Options and fields

Every option in the man pages of Slurm 24.11's commands works, or is [below](#why-an-option-does-not-work) with the reason why not.
`--help` and `man` say what each does. [Reading the cluster](queries.md#what-differs-from-slurm) says which fields are blank or constant. An
unknown field is reported by name.

This page is made from the tables that parse the options, by `REWRITE=1 cargo test -p muster-commands manual`.
";

/// Writes one command's section. `fields` has a row for each of the command's sets of output
/// fields. Also returns the options that do not work.
fn section<S>(
    command: CommandSyntax<S>,
    fields: &[(&str, Vec<String>)],
) -> (String, Vec<&'static str>) {
    let names = |pick: fn(&OptionAction<S>) -> bool| {
        let picked = command.options.iter().filter(|option| pick(&option.action));
        let mut picked = Vec::from_iter(picked.map(|option| (option.long, option.short)));
        picked.sort_by_key(|(long, _)| long.to_ascii_lowercase());
        Vec::from_iter(picked.into_iter().map(|(long, short)| match short {
            Some(letter) => format!("-{letter}/--{long}"),
            None => format!("--{long}"),
        }))
    };
    let options = [
        (
            "Work",
            names(|action| !matches!(action, OptionAction::Ignored | OptionAction::Unsupported)),
        ),
        ("Warn, and have no effect", names(|action| matches!(action, OptionAction::Ignored))),
        ("Are refused", names(|action| matches!(action, OptionAction::Unsupported))),
    ];
    let rows = options.iter().chain(fields).filter(|(_, names)| !names.is_empty());
    let rows = rows.map(|(kind, names)| format!("| {kind} | `{}` |\n", names.join("` `")));
    let inactive = command
        .options
        .iter()
        .filter(|it| matches!(it.action, OptionAction::Ignored | OptionAction::Unsupported));
    let section =
        format!("\n## `{}`\n\n| | |\n|---|---|\n{}", command.name, String::from_iter(rows));
    (section, inactive.map(|option| option.long).collect())
}

fn reasons(inactive: Vec<&'static str>) -> String {
    let mut by_reason = BTreeMap::<_, BTreeSet<_>>::new();
    for long in inactive {
        let reason = options::reason(long).unwrap_or_else(|| panic!("--{long} has no reason"));
        by_reason.entry(reason).or_default().insert(format!("`--{long}`"));
    }
    let row = |(reason, names): (_, BTreeSet<_>)| {
        format!("| {} | {reason} |\n", Vec::from_iter(names).join(" "))
    };
    let rows = String::from_iter(BTreeSet::from_iter(by_reason.into_iter().map(row)));
    format!("\n## Why an option does not work\n\n| Option | Reason |\n|---|---|\n{rows}")
}

fn formats<G>(fields: &[FormatField<G>]) -> Vec<String> {
    let spelling = |field: &FormatField<G>| {
        let letter = field.letter.map(|letter| format!("%{letter}"));
        Vec::from_iter(letter.into_iter().chain(field.names.split_whitespace().map(String::from)))
            .join("/")
    };
    fields.iter().map(spelling).collect()
}

#[test]
fn the_manual_lists_every_option_and_field() {
    let named = |fields: Vec<&accounting::fields::AccountingField>| {
        fields.iter().map(|it| it.name.to_owned()).collect()
    };
    let sections: [_; COMMANDS.len()] = [
        section(
            sacct::command(),
            &[("Fields", named(accounting::fields::FIELDS.iter().collect()))],
        ),
        section(sacctmgr::command(), &[]),
        section(salloc::command(), &[]),
        section(sattach::command(), &[]),
        section(sbatch::command(), &[]),
        section(sbcast::command(), &[]),
        section(scancel::command(), &[]),
        section(scontrol::command(), &[]),
        section(scrontab::command(), &[]),
        section(sdiag::command(), &[]),
        section(seff::command(), &[]),
        section(sinfo::command(), &[("Fields", formats(sinfo::fields::FIELDS))]),
        section(sprio::command(), &[("Fields", formats(sprio::FIELDS))]),
        section(
            squeue::command(),
            &[
                ("Fields", formats(squeue::fields::JOBS)),
                ("Fields of steps", formats(squeue::steps::STEPS)),
            ],
        ),
        section(sreport::command(), &[]),
        section(srun::command(), &[]),
        section(
            sshare::command(),
            &[("Fields", sshare::FIELDS.iter().map(|it| it.0.to_owned()).collect())],
        ),
        section(sstat::command(), &[("Fields", named(sstat::fields()))]),
    ];
    let (sections, inactive): (Vec<_>, Vec<_>) = sections.into_iter().unzip();
    let page = PREFACE.to_owned() + &sections.concat() + &reasons(inactive.concat());
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(PAGE).unwrap() == page,
        "docs/options.md is stale: see its preface"
    );
}
