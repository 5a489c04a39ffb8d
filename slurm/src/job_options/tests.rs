//! Checks the table against the messages' descriptors, and its rows against each other.

use std::collections::BTreeSet;

use muster_proto::json::field_names;

use super::*;

/// The fields of `JobSpec` that need no row. The first holds others, and the leader fills in the rest.
const NO_OPTIONS: [&str; 6] =
    ["resources", "association", "owners_name", "asked", "sizings", "component"];

fn assert_distinct<T: Ord + std::fmt::Debug + Copy>(items: impl Iterator<Item = T>) {
    let mut seen = BTreeSet::new();
    items.for_each(|item| assert!(seen.insert(item), "{item:?} is in the table twice"));
}

#[test]
fn every_field_of_a_specification_has_a_row() {
    let in_rows = table::rows().flat_map(|row| row.fields.split_whitespace());
    let known = BTreeSet::from_iter(in_rows.chain(NO_OPTIONS).map(String::from));
    let declared = BTreeSet::from_iter(["JobSpec", "Resources"].into_iter().flat_map(field_names));
    let unmatched = Vec::from_iter(known.symmetric_difference(&declared));
    assert!(unmatched.is_empty(), "job.proto and job_options/table.rs differ in {unmatched:?}");
}

#[test]
fn every_field_of_a_change_has_one_row() {
    let rules = &TABLE.change_rules;
    for (index, rule) in rules.iter().enumerate() {
        assert!(rules[..index].iter().all(|earlier| earlier.kind != rule.kind), "rule {index}");
    }
    // Each rule is for a variant of its own, so equal counts leave no variant out.
    let declared = field_names("JobChange").len();
    assert_eq!(rules.len(), declared, "a field of JobChange has no row in job_options/table.rs");
}

#[test]
fn no_name_is_used_twice() {
    assert_distinct(options().iter().map(|option| option.long));
    assert_distinct(filter_fields().iter().map(|field| field.name));
    assert_distinct(display_keys());
    assert_distinct(job_variables(&JobSpec::default()).map(|(name, _)| name));
}

#[test]
fn only_a_command_that_has_an_option_has_variables_for_it() {
    for option in options() {
        for command in [SubmitCommand::Sbatch, SubmitCommand::Salloc, SubmitCommand::Srun] {
            let has_option = option.commands.contains(&command);
            assert!(has_option || option.variables(command).is_empty(), "--{}", option.long);
        }
    }
}
