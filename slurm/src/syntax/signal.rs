//! Signals, by name or by their number on Linux.

use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Signal, Warning};

use super::{ExpectedSyntax, number, without_prefix};

pub const KILL: u32 = 9;
pub const TERM: u32 = 15;
/// SIGRTMAX.
pub const MOST: u32 = 64;

/// The names in the order of their numbers, starting at 1.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// Takes `10`, `USR1` and `sigusr1` alike.
pub fn parse(text: &str) -> Result<u32, ExpectedSyntax> {
    let name = without_prefix(text, "SIG").unwrap_or(text);
    let named = (1..).zip(NAMES).find(|(_, known)| known.eq_ignore_ascii_case(name));
    named
        .map(|(signal, _)| signal)
        .or_else(|| number(text).filter(|signal| (1..=MOST).contains(signal)))
        .ok_or(ExpectedSyntax("a signal's name, or a number from 1 to 64"))
}

/// Formats a signal by name, such as `SIGUSR1`, or by number if it has no name.
pub fn format(number: u32) -> String {
    let name = number.checked_sub(1).and_then(|place| NAMES.get(place as usize));
    name.map_or(format!("signal {number}"), |name| format!("SIG{name}"))
}

/// Parses `--signal`: `[B:]SIGNAL[@SECONDS]`. The signal goes to the batch script with `B:`, and
/// otherwise to the steps.
pub fn parse_warning(text: &str) -> Result<Warning, ExpectedSyntax> {
    let forms = ExpectedSyntax("[B:]SIGNAL[@SECONDS], with up to 65535 seconds");
    let for_script = without_prefix(text, "B:");
    let rest = for_script.unwrap_or(text);
    let (name, lead) = rest.split_once('@').unwrap_or((rest, "60"));
    let scope = if for_script.is_some() { Scope::Script } else { Scope::Steps };
    let signal = Signal { number: parse(name).or(Err(forms))?, scope: scope.into() };
    Ok(Warning { signal: Some(signal), lead_s: number::<u16>(lead).ok_or(forms)?.into() })
}
