//! `scontrol power`, `reboot` and `cancel_reboot`.

use muster_client::console::Exit;
use muster_proto::v1::SwitchNodes;
use muster_proto::v1::command::Action;
use muster_proto::v1::reboot_terms::NextState;
use muster_proto::v1::switch_nodes::Change;
use muster_slurm::syntax::{look_up, without_prefix};

use super::ScontrolShell;
use super::update::{bare, send};
use super::words::{only, too_few};

/// The words between `power` and the nodes.
const POWER: [(&str, Change); 4] = [
    ("up", Change::PowerUp),
    ("down", Change::PowerDown),
    ("down asap", Change::PowerDownAsap),
    ("down force", Change::PowerDownForce),
];

pub(super) fn power(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let (mut request, words) = with_reason(words);
    let (nodes, how) =
        words.split_last().filter(|_| words.len() > 1).ok_or_else(|| too_few("power"))?;
    let how = how.join(" ");
    let change =
        look_up(&POWER, &how).ok_or_else(|| bare(format_args!("unexpected argument: {how}")))?;
    request.set_change(change);
    request.nodes = (*nodes).into();
    send(shell, Action::SwitchNodes(request), "scontrol_power_nodes error")
}

pub(super) fn reboot(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    const NEXT_STATES: [(&str, NextState); 2] =
        [("DOWN", NextState::Down), ("RESUME", NextState::Resume)];
    let (mut request, words) = with_reason(words);
    request.set_change(Change::Reboot);
    for word in words {
        match without_prefix(word, "nextstate=") {
            Some(state) => {
                let invalid = || {
                    bare(format_args!("Invalid state: {state}"))
                        .and_bare("Valid states: DOWN, RESUME")
                };
                request.set_next_state(look_up(&NEXT_STATES, state).ok_or_else(invalid)?);
            }
            None if word.eq_ignore_ascii_case("ASAP") => request.set_change(Change::RebootAsap),
            None if request.nodes.is_empty() => request.nodes = word.into(),
            None => return Err(bare(format_args!("unexpected argument: {word}"))),
        }
    }
    if request.nodes.is_empty() {
        return Err(bare("Missing node list. Specify ALL|<NodeList>"));
    }
    send(shell, Action::SwitchNodes(request), "scontrol_reboot_nodes error")
}

pub(super) fn cancel_reboot(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let nodes = only("cancel_reboot", words)?.clone();
    let request =
        SwitchNodes { nodes, change: Change::CancelReboot.into(), ..SwitchNodes::default() };
    send(shell, Action::SwitchNodes(request), "slurm_update error")
}

/// A request with the `Reason=` among the words, and the other words.
fn with_reason(words: &[String]) -> (SwitchNodes, Vec<&str>) {
    let mut request = SwitchNodes::default();
    let mut others = Vec::new();
    for word in words {
        match without_prefix(word, "reason=") {
            Some(reason) => request.reason = reason.trim_matches('"').into(),
            None => others.push(word.as_str()),
        }
    }
    (request, others)
}
