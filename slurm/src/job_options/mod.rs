//! The table of job options. One row says all that Muster knows about an option, apart from its effect.
//!
//! The rows are in `table.rs`, `layout_rows.rs` and `container.rs`. The table is built once in a process, when it is first read.
//!
//! | Reader | Calls |
//! |---|---|
//! | `sbatch`, `salloc` and `srun` | [`options`] for their command lines, variables and help |
//! | `scontrol update` | [`update_keys`] |
//! | `scontrol show job` | [`display_keys`] and [`display`] |
//! | the submit filter | [`filter_fields`] and [`change_rule`] |
//! | the leader's decisions | [`size_limits`] and [`change_rule`] |
//! | whatever starts a job's processes | [`job_variables`] |
//!
//! To add an option, add its field to `JobSpec` or `Resources` in `job.proto`. If it can be updated,
//! add a field to `JobChange` in `command.proto` too. Then write its row, and the code that acts on
//! the field. A test fails while a field of those three messages has no row.

mod change;
pub mod container;
mod display;
mod filter;
pub mod layout;
mod layout_rows;
pub mod parse;
mod row;
mod table;
#[cfg(test)]
mod tests;
mod update;
mod value;

use std::mem::discriminant;
use std::sync::LazyLock;

pub use change::{ChangeRule, UpdateKey};
use display::DisplayKey;
pub use display::DisplayValue;
pub use filter::FilterField;
use muster_proto::v1::JobSpec;
use muster_proto::v1::job_change::Field;
pub use row::{
    ArgumentSyntax, CommandSideOption, OptionEffect, OptionSpelling, SizeLimit, SubmitCommand,
};
use row::{JobVariable, OptionRow};
pub use value::{CommandEnvironment, MISUSE, OptionError, OptionInput};

static TABLE: LazyLock<OptionTable> = LazyLock::new(|| OptionTable::new(table::rows()));

/// The rows, regrouped into one list for each reader. Each list keeps the order of the rows.
#[derive(Default)]
struct OptionTable {
    options: Vec<OptionSpelling>,
    job_variables: Vec<JobVariable>,
    size_limits: Vec<SizeLimit>,
    change_rules: Vec<ChangeRule>,
    update_keys: Vec<UpdateKey>,
    filter_fields: Vec<FilterField>,
    display_keys: Vec<DisplayKey>,
}

impl OptionTable {
    fn new(rows: impl Iterator<Item = OptionRow>) -> Self {
        let mut table = Self::default();
        for row in rows {
            table.options.extend(row.spelling);
            table.job_variables.extend(row.job_variables);
            table.size_limits.extend(row.size_limits);
            table.change_rules.extend(row.change_rules);
            table.update_keys.extend(row.update_keys);
            table.filter_fields.extend(row.filter_fields);
            table.display_keys.extend(row.display_keys);
        }
        table
    }
}

/// The job options of all three commands, in the order of `--help`.
pub fn options() -> &'static [OptionSpelling] {
    &TABLE.options
}

/// The variables that repeat a job's options. A variable with the value `None` must not be set.
pub fn job_variables(spec: &JobSpec) -> impl Iterator<Item = (&'static str, Option<String>)> {
    TABLE.job_variables.iter().map(|variable| (variable.name, (variable.value)(spec)))
}

pub fn size_limits() -> &'static [SizeLimit] {
    &TABLE.size_limits
}

/// The rule for this kind of change.
pub fn change_rule(change: &Field) -> &'static ChangeRule {
    let rule = TABLE.change_rules.iter().find(|rule| rule.kind == discriminant(change));
    rule.expect("a test checks that every field of JobChange has a row")
}

/// No abbreviation stands for two of these keys, so their order does not matter.
pub fn update_keys() -> &'static [UpdateKey] {
    &TABLE.update_keys
}

pub fn filter_fields() -> &'static [FilterField] {
    &TABLE.filter_fields
}

pub fn display_keys() -> impl Iterator<Item = &'static str> {
    TABLE.display_keys.iter().map(|key| key.name)
}

/// The value that a job shows under a key of `scontrol show job`. It is blank if no row has the key.
pub fn display<'a>(spec: &'a JobSpec, name: &str) -> DisplayValue<'a> {
    let key = TABLE.display_keys.iter().find(|key| key.name == name);
    key.map_or(DisplayValue::Blank, |key| (key.value)(spec))
}
