//! Tables and lists of `sacct`'s own fields, for the attempts and steps of a job.

use maud::{Markup, html};
use muster_commands::accounting::fields::FIELDS;
use muster_commands::accounting::row::{AccountingRow, state_of};

use crate::request::PageRequest;
use crate::widgets;

/// A heading as [`widgets::table`] takes it, the name of the field, and the class of its cells.
pub type SacctColumn = (&'static str, &'static str, &'static str);

pub const ATTEMPTS: &[SacctColumn] = &[
    ("Job", "JobID", "brief"),
    (">Restarts", "Restarts", "number"),
    ("State", "State", "brief"),
    (">Exit", "ExitCode", "number"),
    ("Start", "Start", "brief"),
    (">Time", "Elapsed", "number"),
    ("Nodes", "NodeList", "name"),
    ("Given", "AllocTRES", "wide"),
];

pub const STEPS: &[SacctColumn] = &[
    ("Step", "JobID", "brief"),
    ("Name", "JobName", "name"),
    ("State", "State", "brief"),
    (">Exit", "ExitCode", "number"),
    ("Start", "Start", "brief"),
    (">Time", "Elapsed", "number"),
    ("Nodes", "NodeList", "name"),
    (">Tasks", "NTasks", "number"),
    (">CPU time", "TotalCPU", "number"),
    (">Peak memory", "MaxRSS", "number"),
];

/// Returns what `sacct` prints in the field with this name.
pub fn value(request: &PageRequest, row: &AccountingRow, name: &str) -> String {
    let field = FIELDS.iter().find(|field| field.name == name).expect("sacct has the field");
    request.cell(field.value(row))
}

/// Returns the style sheet's class for the state that `sacct` prints.
pub fn tone(row: &AccountingRow) -> &'static str {
    let state = row.step.map(|step| step.shown_state()).or(state_of(&row.job).state);
    widgets::tone(state.unwrap_or_default())
}

/// With `links`, each id leads to the page of its task or component.
pub fn table<'a>(
    request: &PageRequest,
    columns: &[SacctColumn],
    rows: impl Iterator<Item = AccountingRow<'a>>,
    links: bool,
) -> Markup {
    let cell = |row: &AccountingRow, name| {
        let text = value(request, row, name);
        let is_one_job = row.job.index().is_some() || row.job.array().is_none();
        match name {
            "JobID" if links && is_one_job => {
                html! { a href=(request.url.page_of(&row.job)) { (text) } }
            }
            "State" => html! {
                span.badge.(tone(row)) { (text) }
                @if row.step.is_none() { (widgets::import_mark(&row.job)) }
            },
            _ => html! { (text) },
        }
    };
    let rows = html! {
        @for row in rows { tr { @for (_, name, class) in columns { td class=(class) { (cell(&row, *name)) } } } }
    };
    widgets::table(&Vec::from_iter(columns.iter().map(|column| column.0)), rows)
}
