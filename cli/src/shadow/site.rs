//! Logs Slurm's settings, nodes, partitions and reservations, from what `scontrol show` prints.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{NodeChanged, NodeRegistered, Outage, Reservation, ReservationFlags};
use muster_slurm::config::{self, ConfigFiles, NoteKind, ParsedConfig};
use muster_slurm::syntax::{hostlist, number};
use muster_slurm::units::Time;

use super::log::ShadowLog;

/// How the cluster-wide keys that bear on the schedule begin. The others name programs and hosts, which a
/// shadow has no use for.
const CLUSTER_KEYS: &str = "AccountingStorageEnforce ClusterName DefMemPer DependencyParameters \
    EnforcePartLimits FairShare JobRequeue Licenses MaxArraySize MaxJobCount MaxMemPer MaxTasksPerNode \
    MinJobAge OverTimeLimit Preempt Priority SchedulerParameters SchedulerType SelectType";
/// Each field of `scontrol show node`, with its key in `slurm.conf`.
const NODE_KEYS: [(&str, &str); 13] = [
    ("NodeName", "NodeName"),
    ("CPUTot", "CPUs"),
    ("Sockets", "Sockets"),
    ("CoresPerSocket", "CoresPerSocket"),
    ("ThreadsPerCore", "ThreadsPerCore"),
    ("CoreSpecCount", "CoreSpecCount"),
    ("CPUSpecList", "CpuSpecList"),
    ("RealMemory", "RealMemory"),
    ("MemSpecLimit", "MemSpecLimit"),
    ("TmpDisk", "TmpDisk"),
    ("Weight", "Weight"),
    ("AvailableFeatures", "Features"),
    ("Gres", "Gres"),
];
const PARTITION_KEYS: &str = "PartitionName AllowAccounts AllowGroups AllowQos Default DefaultTime \
    DefMemPerCPU DefMemPerNode DenyAccounts DenyQos ExclusiveUser GraceTime Hidden LLN MaxCPUsPerNode \
    MaxMemPerCPU MaxMemPerNode MaxNodes MaxTime MinNodes OverSubscribe PreemptMode PriorityJobFactor \
    PriorityTier QoS ReqResv RootOnly State TRESBillingWeights";
const NOT_SET: [&str; 3] = ["", "(null)", "N/A"];

/// One line of `scontrol --oneliner show`.
#[derive(Clone, Copy)]
struct ShownRecord<'a>(&'a str);

impl<'a> ShownRecord<'a> {
    fn all(text: &'a str, first_key: &'a str) -> impl Iterator<Item = Self> {
        text.lines().filter(move |line| line.starts_with(first_key)).map(Self)
    }

    /// The first word of a field's value, if it is set.
    fn get(self, key: &str) -> Option<&'a str> {
        let mut words = self.0.split(' ');
        let value = words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        value.filter(|value| !NOT_SET.contains(value))
    }

    fn list(self, key: &str) -> impl Iterator<Item = &'a str> {
        self.get(key).unwrap_or_default().split_terminator([',', '+'])
    }

    fn time_ms(self, key: &str) -> Option<i64> {
        number::<u32>(self.get(key)?).map(|seconds| i64::from(seconds) * 1000)
    }
}

/// The `Key = value` lines of `scontrol show config`, with the first word of each value.
fn settings(shown: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = shown.lines().filter_map(|line| line.split_once(" = "));
    pairs.map(|(key, value)| (key.trim(), value.split(' ').next().unwrap_or_default()))
}

pub fn setting<'a>(shown: &'a str, key: &str) -> &'a str {
    settings(shown).find(|(name, _)| *name == key).map_or("", |(_, value)| value)
}

/// Logs the configuration if it has changed. A line that Muster cannot take is left out with a warning.
pub fn configure(log: &mut ShadowLog, shown: &str, nodes: &str, partitions: &str) -> Result<()> {
    let mut lines = slurm_conf(shown, nodes, partitions);
    for error in inspect(&lines).errors {
        if let Some(line) = error.place.line.checked_sub(1).and_then(|nth| lines.get_mut(nth)) {
            let first = line.split(' ').next().unwrap_or_default();
            log.warn(format!("{first} is left out: {}", error.cause));
            line.clear();
        }
    }
    let ParsedConfig { config, errors, notes, .. } = inspect(&lines);
    if let Some(error) = errors.first() {
        bail!("Muster cannot take Slurm's configuration: {}", error.cause);
    }
    for note in
        notes.iter().filter(|it| [NoteKind::Refused, NoteKind::Unsupported].contains(&it.kind))
    {
        log.warn(format!("Muster lacks {}: {}", note.subject, note.effect));
    }
    match *log.state.config() == config {
        true => Ok(()),
        false => log.record(Kind::Configured(Box::new(config))),
    }
}

fn inspect(lines: &[String]) -> ParsedConfig {
    let main = Path::new("slurm.conf");
    let mut read = |path: &Path| -> io::Result<Vec<u8>> {
        (path == main).then(|| lines.join("\n").into()).ok_or(io::ErrorKind::NotFound.into())
    };
    config::inspect(main, ConfigFiles { read: &mut read, glob: &|_| Vec::new() })
}

fn slurm_conf(shown: &str, nodes: &str, partitions: &str) -> Vec<String> {
    let bears = |key: &str| CLUSTER_KEYS.split(' ').any(|start| key.starts_with(start));
    let set = settings(shown).filter(|(key, value)| bears(key) && !NOT_SET.contains(value));
    let mut lines = Vec::from_iter(set.map(|(key, value)| format!("{key}={value}")));
    let line = |record: ShownRecord, keys: &mut dyn Iterator<Item = (&str, &str)>| {
        let pair = |(field, key)| Some(format!("{key}={}", without_remarks(record.get(field)?)));
        Vec::from_iter(keys.filter_map(pair)).join(" ")
    };
    let mut names = BTreeSet::new();
    for node in ShownRecord::all(nodes, "NodeName=") {
        names.extend(node.get("NodeName"));
        lines.push(line(node, &mut NODE_KEYS.into_iter()));
    }
    for partition in ShownRecord::all(partitions, "PartitionName=") {
        // A partition lists its future nodes too, which `scontrol show node` leaves out.
        let members = hostlist::expand(partition.get("Nodes").unwrap_or_default());
        let members = members.unwrap_or_default().into_iter().filter(|it| names.contains(&**it));
        let keys = line(partition, &mut PARTITION_KEYS.split(' ').map(|key| (key, key)));
        lines.push(format!("{keys} Nodes={}", hostlist::fold(members)));
    }
    lines
}

/// Removes what stands in brackets, as in `gpu:4(S:0-1)`.
fn without_remarks(value: &str) -> String {
    value.split(['(', ')']).step_by(2).collect()
}

/// Registers new nodes and resumes those that are back. Returns the new outages, each with its time.
pub fn follow_nodes(log: &mut ShadowLog, nodes: &str) -> Result<Vec<(Time, Kind)>> {
    let mut outages = Vec::new();
    for shown in ShownRecord::all(nodes, "NodeName=") {
        let node = shown.get("NodeName").unwrap_or_default().to_owned();
        if log.state.node(&node).is_none() {
            log.record(Kind::NodeRegistered(NodeRegistered {
                node: node.clone(),
                incarnation: b"slurm".to_vec().into(),
                address: shown.get("NodeAddr").unwrap_or(&node).into(),
                boot_ms: shown.time_ms("BootTime").unwrap_or(log.state.now().0),
                ..NodeRegistered::default()
            }))?;
        }
        let outage = outage(shown);
        if log.state.outage(&node) == outage.as_ref() {
            continue;
        }
        let since = outage.as_ref().map(|outage| Time(outage.since_ms));
        let change = Kind::NodeChanged(NodeChanged { node, outage });
        match since {
            Some(since) => outages.push((since, change)),
            None => log.record(change)?,
        }
    }
    Ok(outages)
}

fn outage(node: ShownRecord) -> Option<Outage> {
    let is = |flag| node.list("State").any(|state| state == flag);
    // Such as `Reason=bad fan [root@1798908423]`.
    let signed = node.0.split_once(" Reason=").map_or("", |(_, rest)| rest);
    let signature = signed.match_indices(" [").find_map(|(at, _)| {
        let (by, seconds) = signed[at + 2..].split_once(']')?.0.rsplit_once('@')?;
        Some((&signed[..at], by, number::<u32>(seconds)?))
    });
    let (reason, by, seconds) = signature.unwrap_or((signed, "", 0));
    let outage = Outage {
        down: is("DOWN"),
        drained: is("DRAIN") || is("FAIL"),
        failing: is("FAIL"),
        silent: is("DOWN") && is("NOT_RESPONDING"),
        reason: reason.into(),
        by: by.into(),
        since_ms: i64::from(seconds) * 1000,
        ..Outage::default()
    };
    (outage.down || outage.drained).then_some(outage)
}

pub fn follow_reservations(log: &mut ShadowLog, shown: &str) -> Result<()> {
    let all = Vec::from_iter(ShownRecord::all(shown, "ReservationName=").filter_map(reservation));
    let names = log.state.reservations().map(|reservation| reservation.name.clone());
    for gone in Vec::from_iter(names.filter(|name| all.iter().all(|it| it.name != *name))) {
        log.record(Kind::Unreserved(gone))?;
    }
    for mut reservation in all {
        reservation.nodes.retain(|name| log.state.layout().find_node(name).is_some());
        if log.state.reservation(&reservation.name) != Some(&reservation) {
            log.record(Kind::Reserved(reservation))?;
        }
    }
    Ok(())
}

fn reservation(shown: ShownRecord) -> Option<Reservation> {
    let has = |wanted| shown.list("Flags").any(|flag| flag == wanted);
    // A name after `-` is kept out, and Muster has only lists of those who are let in.
    let admitted =
        |key| shown.list(key).filter(|it| !it.starts_with('-')).map(String::from).collect();
    Some(Reservation {
        name: shown.get("ReservationName")?.into(),
        start_ms: shown.time_ms("StartTime")?,
        end_ms: shown.time_ms("EndTime")?,
        nodes: hostlist::expand(shown.get("Nodes").unwrap_or_default()).ok()?,
        users: admitted("Users"),
        accounts: admitted("Accounts"),
        partition: shown.get("PartitionName").unwrap_or_default().into(),
        flags: Some(ReservationFlags {
            maintenance: has("MAINT"),
            ignore_jobs: has("IGNORE_JOBS"),
            overlap: has("OVERLAP"),
            magnetic: has("MAGNETIC"),
            flex: has("FLEX"),
            any_nodes: has("ANY_NODES"),
            ..ReservationFlags::default()
        }),
        ..Reservation::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_line_becomes_its_declaration_and_its_outage() {
        let node = "NodeName=g1 CoresPerSocket=2 CPUTot=8 AvailableFeatures=(null) \
            Gres=gpu:a100:2(S:0,1),shard:8(S:0) RealMemory=900 Sockets=2 State=DOWN+DRAIN+NOT_RESPONDING \
            ThreadsPerCore=2 Reason=fan [left] Weight=9 [ann@12] Comment=a [b@3]";
        let lines =
            slurm_conf("MinJobAge = 2 sec\nMailProg = /x", node, "PartitionName=p Nodes=g[1-2]");
        let config = inspect(&lines).config;
        assert_eq!((config.min_job_age_s, &*config.mail_program), (2, ""));
        let declared = &config.nodes[0];
        assert_eq!((declared.cpus, declared.gpus[0].count, declared.resources.len()), (8, 2, 1));
        assert_eq!(config.partitions[0].nodes, ["g1"]);
        let Outage { silent, drained, reason, by, since_ms, .. } =
            outage(ShownRecord(node)).unwrap();
        assert!(silent && drained);
        assert_eq!((&*reason, &*by, since_ms), ("fan [left] Weight=9", "ann", 12_000));
    }
}
