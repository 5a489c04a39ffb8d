//! What the submit filters made of a command, and the words in which a user hears from them.

use muster_core::decide::FilterVerdicts;
use muster_proto::v1::{Amendment, Refusal};
use muster_slurm::limits::{NAME_BYTES, REMARK_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use tracing::warn;

#[derive(Default)]
pub struct FilterReport {
    pub amendments: Vec<Amendment>,
    pub verdicts: FilterVerdicts,
}

/// Logs how a filter failed, and tells the user the same.
pub fn failure(filter: &str, cause: impl ToString) -> Refusal {
    let detail = format!("{filter}: {:.NAME_BYTES$}", cause.to_string());
    warn!("{}", detail.escape_debug());
    refuse_with(Code::FilterFailed, detail)
}

/// A filter's message as lines that each end in a newline. As in Slurm, empty lines are left out.
/// Commands show a control character as an escape, so colours are removed and tabs become blanks.
pub fn user_lines(message: &str, prefix: &str) -> String {
    let message = &message[..message.floor_char_boundary(REMARK_BYTES)];
    let mut parts = message.split("\x1b[");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let after_codes = part.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        plain += after_codes.strip_prefix('m').unwrap_or(part);
    }
    let lines = plain.lines().filter(|line| !line.is_empty());
    lines.map(|line| format!("{prefix}{}\n", line.replace('\t', "    "))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_loses_its_colours_tabs_and_empty_lines() {
        assert_eq!(user_lines("\n\x1b[1;31mNo\x1b[0m\r\n\n\tgo", "0: "), "0: No\n0:     go\n");
    }
}
