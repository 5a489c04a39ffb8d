//! Writes `docs/options.md` from the commands' tables, and checks that it is current.

use crate::options::{CommandSyntax, OptionAction};
use crate::table::FormatField;
use crate::*;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/options.md");
const PREFACE: &str = "# Options and fields

Every option in the man pages of Slurm 22.05's commands works, draws a warning, or is refused by name. `--help` and `man` say
what each does. [Reading the cluster](queries.md#what-differs-from-slurm) says which fields are blank or constant. An
unknown field is reported by name.

This page is made from the tables that parse the options, by `REWRITE=1 cargo test -p muster-commands manual`.
";

/// Writes one command's section. `fields` has a row for each of the command's sets of output
/// fields.
fn section<S>(command: CommandSyntax<S>, fields: &[(&str, Vec<String>)]) -> String {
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
    format!("\n## `{}`\n\n| | |\n|---|---|\n{}", command.name, String::from_iter(rows))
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
    let page = PREFACE.to_owned() + &sections.concat();
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(PAGE).unwrap() == page,
        "docs/options.md is stale: see its preface"
    );
}
