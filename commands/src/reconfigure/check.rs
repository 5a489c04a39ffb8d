//! Decides whether a parsed `slurm.conf` is refused, and warns of its settings that have no effect.

use anyhow::{Result, bail};
use muster_client::visible::visible;
use muster_slurm::config::{NoteKind, ParsedConfig};

/// The reasons for which the file is refused, worst first.
pub fn refusal_reasons(parsed: &ParsedConfig, accepts_losses: bool) -> Vec<String> {
    let losses = parsed.refused().filter(|_| !accepts_losses).map(ToString::to_string);
    let all = parsed.errors.iter().map(ToString::to_string).chain(losses);
    all.map(|fault| visible(fault.as_bytes()).to_string()).collect()
}

/// Refuses a file that has errors. Unless `accepts_losses`, it also refuses unsupported settings
/// that `MusterIgnore` does not accept.
pub fn ensure_acceptable(parsed: &ParsedConfig, accepts_losses: bool) -> Result<()> {
    match &refusal_reasons(parsed, accepts_losses)[..] {
        [] => Ok(()),
        [only] => bail!("{only}"),
        all => bail!("the file is refused for {} reasons:\n{}", all.len(), all.join("\n")),
    }
}

pub(super) fn warn(parsed: &ParsedConfig) {
    let mut not_needed = Vec::new();
    for note in &parsed.notes {
        match note.kind {
            NoteKind::Ignored => {}
            NoteKind::NotNeeded => not_needed.push(note.subject.escape_debug().to_string()),
            _ => eprintln!("muster: warning: {}", visible(note.to_string().as_bytes())),
        }
    }
    if !not_needed.is_empty() {
        eprintln!("muster: not needed: {}", not_needed.join(", "));
    }
}
