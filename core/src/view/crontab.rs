//! Shows a user's crontab.

use crate::facts::CrontabRecord;
use crate::state::State;

const DISABLED: &[u8] = b"#DISABLED: ";

/// The crontab's text, in which the lines of each job that was cancelled are comments.
pub fn crontab_text(state: &State, crontab: &CrontabRecord, text: &[u8]) -> Vec<u8> {
    let cancelled =
        crontab.entries.iter().zip(crontab.jobs()).filter(|(_, id)| state.job(*id).is_none());
    let cancelled = Vec::from_iter(cancelled.map(|(entry, _)| entry.first_line..=entry.last_line));
    let mut shown = Vec::new();
    for (line, number) in text.split_inclusive(|byte| *byte == b'\n').zip(0..) {
        if cancelled.iter().any(|lines| lines.contains(&number)) {
            shown.extend(DISABLED);
        }
        shown.extend(line);
    }
    shown
}
