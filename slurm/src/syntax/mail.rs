//! Parses and formats `--mail-type`.

use std::collections::BTreeSet;

use muster_proto::v1::MailType::{self, *};

use super::{ExpectedSyntax, look_up};

/// The types, in the order in which they are printed.
const TYPES: [(&str, MailType); 11] = [
    ("INVALID_DEPEND", InvalidDepend),
    ("BEGIN", Begin),
    ("END", End),
    ("FAIL", Fail),
    ("REQUEUE", Requeue),
    ("STAGE_OUT", StageOut),
    ("TIME_LIMIT", TimeLimit),
    ("TIME_LIMIT_90", TimeLimit90),
    ("TIME_LIMIT_80", TimeLimit80),
    ("TIME_LIMIT_50", TimeLimit50),
    ("ARRAY_TASKS", ArrayTasks),
];
const ALL: [MailType; 6] = [InvalidDepend, Begin, End, Fail, Requeue, StageOut];
const FORMS: ExpectedSyntax =
    ExpectedSyntax("a list of NONE, ALL, BEGIN, END, FAIL, REQUEUE, TIME_LIMIT and the like");

/// Returns the types sorted and without repeats. `NONE` anywhere in the list gives an empty result.
pub fn parse(list: &str) -> Result<Vec<MailType>, ExpectedSyntax> {
    let mut types = BTreeSet::new();
    for name in list.split_terminator(',') {
        if name.eq_ignore_ascii_case("NONE") {
            return Ok(Vec::new());
        } else if name.eq_ignore_ascii_case("ALL") {
            types.extend(ALL);
        } else {
            types.insert(look_up(&TYPES, name).ok_or(FORMS)?);
        }
    }
    Ok(types.into_iter().collect())
}

/// Formats the types, such as `BEGIN,END`, or `NONE` if there are none.
pub fn format(types: impl Iterator<Item = MailType>) -> String {
    let types: BTreeSet<_> = types.collect();
    let names: Vec<_> =
        TYPES.iter().filter(|(_, kind)| types.contains(kind)).map(|&(name, _)| name).collect();
    if names.is_empty() { "NONE".into() } else { names.join(",") }
}
