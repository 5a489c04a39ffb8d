//! The words and figures of a report of suspects.

use jiff::tz::TimeZone;
use muster_proto::v1::suspect::Treatment;
use muster_proto::v1::{Suspect, SuspectReport, SuspectXid};
use muster_slurm::syntax::{counted, moment};
use muster_slurm::units::Time;
use muster_slurm::xid;

/// The columns of [`cells`], and last that of the examples. `>` marks a column of numbers.
pub const HEADINGS: [&str; 9] = [
    "Suspect",
    ">Jobs",
    ">Failed",
    ">Expected",
    ">Users",
    ">Chance",
    "Since",
    "Action",
    "Examples",
];
const LEAST_CHANCE: f64 = 1e-99;

/// Such as `n1` or `n1:gpu0`, which `--touched` takes.
pub fn name(Suspect { node, gpu, .. }: &Suspect) -> String {
    gpu.map_or(node.clone(), |index| format!("{node}:gpu{index}"))
}

pub fn cells(suspect: &Suspect, zone: &TimeZone) -> [String; HEADINGS.len() - 1] {
    let action = match suspect.treatment() {
        Treatment::None => "none",
        Treatment::Avoided => "avoided",
        Treatment::Drained => "drained",
    };
    [
        name(suspect),
        suspect.jobs.to_string(),
        suspect.failures.to_string(),
        format!("{:.1}", suspect.expected_failures),
        suspect.users.to_string(),
        format!("{:.0e}", suspect.chance.max(LEAST_CHANCE)),
        moment::format(Time(suspect.since_ms), zone),
        action.into(),
    ]
}

pub fn summary(report: &SuspectReport, zone: &TimeZone) -> String {
    let suspects = match report.suspects.len() {
        0 => "No suspects".into(),
        count => counted(count as u64, "suspect"),
    };
    let since = moment::format(Time(report.since_ms), zone);
    format!("{suspects}, from {} that ended since {since}.", counted(report.jobs, "job"))
}

/// What the reader should know beside the table.
pub fn remarks(report: &SuspectReport) -> impl Iterator<Item = String> {
    let shortened = "that span has too many jobs, so only its last part was searched";
    let entangled = format!(
        "jobs fail more than chance allows on {}, but too few ran on these nodes apart to show \
         which is at fault",
        report.entangled
    );
    let remarks =
        [(report.is_shortened, shortened.into()), (!report.entangled.is_empty(), entangled)];
    remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark))
}

pub fn xid_line(suspect: &Suspect, SuspectXid { gpu, xid, count }: &SuspectXid) -> String {
    let gpu = gpu.map_or("A GPU".into(), |index| format!("GPU {index}"));
    format!("{gpu} of {} had {} ({}).", suspect.node, xid::explain(*xid), counted(*count, "time"))
}
