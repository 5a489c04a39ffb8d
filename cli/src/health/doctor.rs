//! `muster doctor`: checks the cluster's health, and says what to do about each problem. What
//! this host cannot see is reported as not checked, and never as good or bad.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use muster_client::visible::visible;
use muster_client::{BlockingClient, Error};
use muster_commands::queries::refusals::refusal_text;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, ControllerStatus, Health, NodeView, Stall};
use muster_slurm::syntax::{counted, duration, hostlist};

use super::status::{connect, find_leader, unseen_leader};
use crate::local::LocalClusterArgs;
use crate::output::print;

const GIB: u64 = 1 << 30;
/// A disk that will be full within this many days draws a warning.
const FORECAST_DAYS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ProblemSeverity {
    Warn,
    Fail,
}

/// A problem's severity, its description, and the remedy.
type HealthProblem = (ProblemSeverity, String, &'static str);
type DoctorCheck = fn(&ClusterHealth) -> HealthFindings;

/// Whose reports a check reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckedHosts {
    ThisHost,
    Controllers,
    Nodes,
    Both,
}

const CHECKS: &[(&str, CheckedHosts, DoctorCheck)] = &[
    ("this host", CheckedHosts::ThisHost, this_host),
    ("quorum", CheckedHosts::Controllers, quorum),
    ("leader", CheckedHosts::Controllers, leader),
    ("clocks", CheckedHosts::Both, clocks),
    ("certificates", CheckedHosts::Both, certificates),
    ("disk space", CheckedHosts::Controllers, disks),
    ("fsync", CheckedHosts::Controllers, syncs),
    ("cgroups", CheckedHosts::Nodes, cgroups),
    ("nodes", CheckedHosts::Nodes, nodes),
    ("trust", CheckedHosts::Nodes, trust),
    ("releases", CheckedHosts::Both, releases),
    ("witnesses", CheckedHosts::Controllers, witnesses),
];

/// What the controllers report about themselves and the nodes.
#[derive(Default)]
struct ClusterHealth {
    /// Why this host's certificate keeps it from asking, if it does.
    certificate_fault: Option<String>,
    controllers: Vec<ControllerStatus>,
    nodes: Vec<NodeView>,
    /// Why `nodes` could not be read.
    nodes_unknown: Option<String>,
    is_configured: bool,
    /// Whether the configuration is from before nodes were limited to their jobs.
    trusts_every_node: bool,
}

#[derive(Default)]
struct HealthFindings {
    /// The hosts that have each problem.
    faults: BTreeMap<HealthProblem, Vec<String>>,
    /// The message to print if there is no problem.
    healthy_message: String,
}

impl HealthFindings {
    fn new(healthy_message: impl Into<String>) -> Self {
        Self { healthy_message: healthy_message.into(), ..Self::default() }
    }

    fn note(
        &mut self,
        severity: Option<ProblemSeverity>,
        host: &str,
        what: impl Into<String>,
        remedy: &'static str,
    ) {
        if let Some(severity) = severity {
            let hosts = self.faults.entry((severity, what.into(), remedy)).or_default();
            hosts.extend((!host.is_empty()).then(|| host.to_owned()));
        }
    }
}

fn severity(is_bad: bool, is_grave: bool) -> Option<ProblemSeverity> {
    is_grave.then_some(ProblemSeverity::Fail).or(is_bad.then_some(ProblemSeverity::Warn))
}

const WARN: Option<ProblemSeverity> = Some(ProblemSeverity::Warn);
const FAIL: Option<ProblemSeverity> = Some(ProblemSeverity::Fail);

pub fn run(folder: &LocalClusterArgs) -> Result<()> {
    let cluster = ClusterHealth::read(&mut connect(folder)?)?;
    let (report, worst) = examine(&cluster);
    print(report)?;
    ensure!(cluster.answering().next().is_some(), "this host cannot tell how the cluster is");
    ensure!(worst != FAIL, "the cluster needs attention");
    Ok(())
}

fn examine(cluster: &ClusterHealth) -> (String, Option<ProblemSeverity>) {
    let mut lines = Vec::new();
    let mut worst = None;
    let is_blind = cluster.answering().next().is_none();
    for (topic, hosts, check) in CHECKS {
        let unknown = match hosts {
            CheckedHosts::ThisHost => None,
            _ if is_blind => Some("no controller answers this host"),
            CheckedHosts::Nodes => cluster.nodes_unknown.as_deref(),
            _ => None,
        };
        if let Some(cause) = unknown {
            lines.push(format!("?     {topic:13} not checked: {cause}"));
            continue;
        }
        let HealthFindings { faults, mut healthy_message } = check(cluster);
        if *hosts == CheckedHosts::Both && cluster.nodes_unknown.is_some() {
            healthy_message += " (nodes not checked)";
        }
        lines.extend(faults.is_empty().then(|| format!("ok    {topic:13} {healthy_message}")));
        for ((severity, what, remedy), hosts) in faults.into_iter().rev() {
            let mark = if severity == ProblemSeverity::Fail { "FAIL" } else { "warn" };
            let hosts = if hosts.is_empty() { String::new() } else { hostlist::fold(hosts) + ": " };
            lines.extend([
                format!("{mark}  {topic:13} {hosts}{what}"),
                format!("{:20}{remedy}", ""),
            ]);
            worst = worst.max(Some(severity));
        }
    }
    (lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))).collect(), worst)
}

impl ClusterHealth {
    fn read(client: &mut BlockingClient) -> Result<Self> {
        let mut cluster = match client.controllers() {
            Ok(controllers) => Self { controllers, ..Self::default() },
            Err(Error::Rejected(cause)) if cause.contains("certificate") => {
                Self { certificate_fault: Some(cause), ..Self::default() }
            }
            Err(error) => return Err(error.into()),
        };
        let answer = match find_leader(&cluster.controllers) {
            None => Err("only a leader can tell".to_owned()),
            Some(leader) if leader.stall.is_some() => Err("the leader is stuck".to_owned()),
            Some(_) => {
                client.read(Subject::Cluster(ClusterQuery::default())).map_err(|it| it.to_string())
            }
        };
        match answer {
            Ok(Answer { refused: Some(refusal), .. }) => {
                cluster.nodes_unknown = Some(refusal_text(&refusal))
            }
            Ok(answer) => {
                cluster.nodes = answer.nodes;
                cluster.is_configured = !answer.cluster_name.is_empty();
                cluster.trusts_every_node =
                    answer.config.is_some_and(|it| it.login_nodes.is_none());
            }
            Err(cause) => cluster.nodes_unknown = Some(cause),
        }
        Ok(cluster)
    }

    fn answering(&self) -> impl Iterator<Item = &ControllerStatus> {
        self.controllers.iter().filter(|it| it.role() != Role::Unreachable)
    }

    /// Returns the controller that clocks and releases are compared with: the leader, or else the first
    /// that answers.
    fn reference_controller(&self) -> ControllerStatus {
        find_leader(&self.controllers).or(self.answering().next()).cloned().unwrap_or_default()
    }

    fn attending(&self) -> impl Iterator<Item = &NodeView> {
        self.nodes.iter().filter(|node| node.attending)
    }
}

fn this_host(cluster: &ClusterHealth) -> HealthFindings {
    let mut found = HealthFindings::new("the controllers accept its certificate");
    if let Some(cause) = &cluster.certificate_fault {
        let remedy = "Have this host join again, and restart its agent. The cluster may be well.";
        found.note(FAIL, "", cause, remedy);
    } else if cluster.answering().next().is_none() {
        for controller in &cluster.controllers {
            let what = format!("no answer to this host ({})", controller.failure);
            let remedy =
                "The fault may be in this host's network. Run `muster doctor` on that host.";
            found.note(FAIL, &controller.name, what, remedy);
        }
    }
    found
}

fn quorum(cluster: &ClusterHealth) -> HealthFindings {
    let count = cluster.controllers.len();
    let leader = find_leader(&cluster.controllers);
    let name = leader.map_or("", |leader| &leader.name);
    let mut found =
        HealthFindings::new(format!("{name} leads, and all {count} controllers answer"));
    match (leader, unseen_leader(&cluster.controllers)) {
        (Some(_), _) => {}
        (None, Some(name)) => {
            let what = "it leads, as another controller says, and this host cannot reach it";
            found.note(FAIL, name, what, "Mend the network between the two.");
        }
        (None, None) => {
            let remedy = "Start the others. Only if most of their disks are lost, see `muster rebuild --help`.";
            found.note(
                FAIL,
                "",
                "no controller that this host reaches leads, or knows of a leader",
                remedy,
            );
        }
    }
    for controller in &cluster.controllers {
        let (severity, what, remedy) = match controller.role() {
            Role::Unreachable => {
                let what = format!("no answer to this host ({})", controller.failure);
                let remedy =
                    "Start it, or mend the network. If it is gone for good, use `muster revoke`.";
                found.note(FAIL, &controller.name, what, remedy);
                continue;
            }
            Role::Learner => (WARN, "no vote yet", "Wait until it has copied the log."),
            _ if leader.is_some_and(|leader| leader.applied > controller.applied + 10_000) => {
                (WARN, "far behind the leader", "Look at its disk and its network.")
            }
            _ => continue,
        };
        found.note(severity, &controller.name, what, remedy);
    }
    let spare = count.saturating_sub(1) / 2;
    let spare = if spare == 0 { "none".into() } else { format!("only {spare}") };
    let what = format!("{} can lose {spare}", counted(count as u64, "controller"));
    let remedy = "Run three or five: see `muster token --help`.";
    found.note(severity(count < 3 || count.is_multiple_of(2), false), "", what, remedy);
    found
}

fn leader(cluster: &ClusterHealth) -> HealthFindings {
    let mut found = HealthFindings::new("no controller is stuck");
    for controller in cluster.answering() {
        if let Some(Stall { lasted_ms, activity, job }) = &controller.stall {
            let (on, remedy) = match job {
                0 => (String::new(), "Restart that controller."),
                job => (
                    format!(", on job {job}"),
                    "Restart every controller with MUSTER_SET_ASIDE=JOB, and cancel the job.",
                ),
            };
            found.note(
                FAIL,
                &controller.name,
                format!("stuck for {} s in {activity}{on}", lasted_ms / 1000),
                remedy,
            );
        }
        for job in &controller.set_aside {
            found.note(
                FAIL,
                &controller.name,
                format!("job {job} is set aside"),
                "Cancel it, and report the bug.",
            );
        }
    }
    found
}

fn clocks(cluster: &ClusterHealth) -> HealthFindings {
    let mut found = HealthFindings::new("all are within 5 s of the leader's");
    let reference_controller = cluster.reference_controller();
    let controllers = cluster
        .answering()
        .map(|status| (&status.name, status.clock_ms - reference_controller.clock_ms));
    let nodes = cluster.attending().filter_map(|it| Some((&it.name, it.vitals?.clock_ahead_ms)));
    for (host, ahead_ms) in controllers.chain(nodes) {
        let off_s = ahead_ms.abs() / 1000;
        let way = if ahead_ms > 0 { "ahead" } else { "behind" };
        let remedy = "Run NTP there. A controller that is 30 s off cannot lead.";
        found.note(severity(off_s >= 5, off_s >= 30), host, format!("{off_s} s {way}"), remedy);
    }
    found
}

fn certificates(cluster: &ClusterHealth) -> HealthFindings {
    let reference_controller = cluster.reference_controller();
    let controllers =
        cluster.answering().filter_map(|it| Some((&it.name, it.health?.certificate_expires_ms)));
    let nodes =
        cluster.attending().filter_map(|it| Some((&it.name, it.vitals?.certificate_expires_ms)));
    let left_s = |expires_ms: i64| {
        ((expires_ms - reference_controller.clock_ms) / 1000).max(0).unsigned_abs()
    };
    let all = Vec::from_iter(controllers.chain(nodes).map(|(host, it)| (host, left_s(it))));
    let least = all.iter().map(|(_, left)| *left).min().unwrap_or(0);
    let mut found =
        HealthFindings::new(format!("the next to expire has {} left", duration::padded(least)));
    for (host, left) in all {
        let lifetime = reference_controller.certificate_lifetime_s;
        let remedy = "It should have been renewed. That host's log says why it was not.";
        let what = format!("it expires within {}", counted(left / 86_400 + 1, "day"));
        found.note(severity(left < lifetime / 3, left < lifetime / 10), host, what, remedy);
    }
    found
}

fn disks(cluster: &ClusterHealth) -> HealthFindings {
    let all = Vec::from_iter(
        cluster.answering().filter_map(|controller| Some((controller, controller.health?))),
    );
    let size = |bytes: u64| format!("{:.1} GiB free", bytes as f64 / GIB as f64);
    let least = all.iter().map(|(_, health)| health.free_bytes).min().unwrap_or(0);
    let days = |health: &Health| health.free_bytes / health.daily_bytes.max(1);
    let lasts = |days: u64| match days {
        3650.. => "for over ten years".to_owned(),
        0 => "for less than a day".to_owned(),
        days => format!("for about {}", counted(days, "day")),
    };
    let shortest = all.iter().map(|(_, health)| days(health)).min().unwrap_or(0);
    let mut found = HealthFindings::new(format!(
        "each controller has at least {}, {}",
        size(least),
        lasts(shortest)
    ));
    for (controller, health) in all {
        let free = health.free_bytes;
        let is_full = controller.is_out_of_space();
        let is_low = free < (health.disk_bytes / 10).min(10 * GIB) || days(&health) < FORECAST_DAYS;
        let remedy =
            "Make room, as with `muster log erase`, and delete nothing in the controller's folder.";
        let what = format!("{}, {}", size(free), lasts(days(&health)));
        found.note(severity(is_low, is_full || free < GIB / 16), &controller.name, what, remedy);
    }
    found
}

fn syncs(cluster: &ClusterHealth) -> HealthFindings {
    let all =
        Vec::from_iter(cluster.answering().filter_map(|it| Some((&it.name, it.health?.sync_us))));
    let time = |us: u64| format!("{:.1} ms", us as f64 / 1000.0);
    let most = all.iter().map(|(_, us)| *us).max().unwrap_or(0);
    let mut found = HealthFindings::new(format!("a write to the log takes at most {}", time(most)));
    for (host, us) in all {
        let remedy = "Every command waits this long. Put the log on a local SSD of its own.";
        found.note(
            severity(us > 50_000, us > 1_000_000),
            host,
            format!("a write takes {}", time(us)),
            remedy,
        );
    }
    found
}

fn cgroups(cluster: &ClusterHealth) -> HealthFindings {
    let mut found = HealthFindings::new("jobs are held to their CPUs and memory");
    for node in cluster.attending() {
        let gap = node.hardware.as_ref().map_or("", |it| &it.unenforced);
        let remedy = "Run the agent as root, from its systemd unit.";
        found.note(severity(!gap.is_empty(), false), &node.name, gap, remedy);
    }
    found
}

fn nodes(cluster: &ClusterHealth) -> HealthFindings {
    let mut found =
        HealthFindings::new(format!("{} in service", counted(cluster.nodes.len() as u64, "node")));
    let unconfigured = severity(!cluster.is_configured, false);
    found.note(unconfigured, "", "none are configured", "Run `muster config apply`.");
    for node in &cluster.nodes {
        let (what, remedy) = match &node.outage {
            Some(outage) => (&*outage.reason, "`muster why NODE` says more."),
            None if node.power.as_ref().is_some_and(|power| power.phase() != Phase::On) => continue,
            None if !node.registered => {
                ("never seen", "Run `muster join` there, and start its agent.")
            }
            None if !node.responding => ("not responding", "Start its agent, or mend its network."),
            None => continue,
        };
        found.note(WARN, &node.name, what, remedy);
    }
    found
}

fn trust(cluster: &ClusterHealth) -> HealthFindings {
    let mut found =
        HealthFindings::new("only consoles, login hosts and MusterLoginNodes speak for any user");
    found.note(
        severity(cluster.trusts_every_node && !cluster.nodes.is_empty(), false),
        "",
        "root on any node can act as any user",
        "After `muster upgrade`, set MusterLoginNodes if users log in to nodes, and run `muster config apply`.",
    );
    found
}

fn witnesses(cluster: &ClusterHealth) -> HealthFindings {
    let leader = find_leader(&cluster.controllers);
    let mut found = HealthFindings::new(match leader.map(|leader| leader.witnesses.len()) {
        None => "only a leader sends to them".to_owned(),
        Some(0) => "none are configured".to_owned(),
        Some(count) => format!("{count} of {count} cosigned the last checkpoint"),
    });
    for witness in leader.iter().flat_map(|leader| &leader.witnesses) {
        let remedy = match witness.sees_fork {
            true => "The log was rewritten, or old files were put back. Tell the auditor.",
            false => "Ask whoever runs it. It needs the line that `muster log key` prints.",
        };
        let what = format!("{}: {}", witness.url, witness.failure);
        found.note(severity(!witness.failure.is_empty(), witness.sees_fork), "", what, remedy);
    }
    found
}

fn releases(cluster: &ClusterHealth) -> HealthFindings {
    let reference_controller = cluster.reference_controller();
    let controllers = cluster.answering().map(|it| (&it.name, &it.software));
    let own = reference_controller.software.clone().unwrap_or_default();
    let mut found = HealthFindings::new(format!(
        "all run {}, with format {}",
        own.version, reference_controller.format
    ));
    for (host, software) in
        controllers.chain(cluster.attending().map(|it| (&it.name, &it.software)))
    {
        if let Some(other) = software.as_ref().filter(|it| **it != own) {
            let what = format!("it runs {}, and the leader {}", other.version, own.version);
            found.note(WARN, host, what, "Finish the upgrade.");
        }
    }
    let is_due = found.faults.is_empty() && own.format > reference_controller.format;
    let what = format!(
        "all know format {}, and the log is in {}",
        own.format, reference_controller.format
    );
    found.note(
        severity(is_due, false),
        "",
        what,
        "Run `muster upgrade`, once you will not go back.",
    );
    found
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Hardware, Health, Vitals};

    use super::*;

    fn healthy() -> ClusterHealth {
        let health = Health {
            free_bytes: 50 * GIB,
            disk_bytes: 100 * GIB,
            sync_us: 300,
            daily_bytes: GIB,
            certificate_expires_ms: 90_000,
        };
        let controller = |(name, role): (&str, Role)| ControllerStatus {
            name: name.into(),
            role: role.into(),
            health: Some(health),
            certificate_lifetime_s: 90,
            ..ControllerStatus::default()
        };
        let node = NodeView {
            name: "n1".into(),
            registered: true,
            responding: true,
            attending: true,
            vitals: Some(Vitals { certificate_expires_ms: 90_000, ..Vitals::default() }),
            ..NodeView::default()
        };
        let roles = [("a", Role::Leader), ("b", Role::Follower), ("c", Role::Follower)];
        ClusterHealth {
            controllers: roles.map(controller).into(),
            nodes: vec![node],
            is_configured: true,
            ..ClusterHealth::default()
        }
    }

    #[test]
    fn what_this_host_cannot_see_is_neither_good_nor_bad() {
        let mut cut_off = healthy();
        cut_off.controllers.iter_mut().for_each(|it| it.set_role(Role::Unreachable));
        let shut_out =
            ClusterHealth { certificate_fault: Some("expired".into()), ..<_>::default() };
        for blind in [cut_off, shut_out] {
            let report = examine(&blind).0;
            let verdicts = report.lines().filter(|line| !line.starts_with([' ', '?']));
            let verdicts = Vec::from_iter(verdicts.map(|line| &line[..15]));
            assert_eq!(verdicts, ["FAIL  this host"], "{report}");
            assert!(!report.contains("rebuild"), "{report}");
        }
        let refused = ClusterHealth {
            nodes_unknown: Some("denied".into()),
            is_configured: false,
            ..healthy()
        };
        let (report, worst) = examine(&refused);
        assert!(
            worst.is_none() && report.contains("?     nodes         not checked: denied"),
            "{report}"
        );
    }

    #[test]
    fn each_fault_is_named_with_its_host_and_its_cure() {
        assert_eq!(examine(&healthy()).1, None);
        let cases: [(fn(&mut ClusterHealth), _); 15] = [
            (
                |it| it.trusts_every_node = true,
                "warn  trust         root on any node can act as any user",
            ),
            (
                |cluster| {
                    cluster.controllers[0].set_role(Role::Unreachable);
                    cluster.controllers[1].leader = "a".into();
                },
                "FAIL  quorum        a: it leads, as another controller says, and this host cannot reach it",
            ),
            (
                |cluster| {
                    cluster.controllers[0].stall =
                        Some(Stall { lasted_ms: 7000, activity: "the scheduler".into(), job: 12 })
                },
                "FAIL  leader        a: stuck for 7 s in the scheduler, on job 12",
            ),
            (
                |it| it.controllers[0].set_aside = vec![12],
                "FAIL  leader        a: job 12 is set aside",
            ),
            (
                |cluster| cluster.controllers[1].health.as_mut().unwrap().daily_bytes = 5 * GIB,
                "warn  disk space    b: 50.0 GiB free, for about 10 days",
            ),
            (
                |it| it.controllers[0].set_role(Role::Candidate),
                "FAIL  quorum        no controller that this host reaches leads, or knows of a leader",
            ),
            (
                |cluster| {
                    cluster.controllers[1].set_role(Role::Unreachable);
                    cluster.controllers[1].failure = "timed out".into();
                },
                "FAIL  quorum        b: no answer to this host (timed out)",
            ),
            (|it| it.controllers.truncate(2), "warn  quorum        2 controllers can lose none"),
            (|it| it.controllers[2].clock_ms = -40_000, "FAIL  clocks        c: 40 s behind"),
            (
                |cluster| cluster.nodes[0].vitals.as_mut().unwrap().clock_ahead_ms = 6_000,
                "warn  clocks        n1: 6 s ahead",
            ),
            (
                |it| it.nodes[0].vitals = Some(Vitals::default()),
                "FAIL  certificates  n1: it expires within 1 day",
            ),
            (
                |cluster| cluster.controllers[1].health.as_mut().unwrap().free_bytes = GIB,
                "warn  disk space    b: 1.0 GiB free, for about 1 day",
            ),
            (
                |cluster| cluster.controllers[1].health.as_mut().unwrap().sync_us = 80_000,
                "warn  fsync         b: a write takes 80.0 ms",
            ),
            (
                |cluster| {
                    cluster.nodes[0].hardware =
                        Some(Hardware { unenforced: "none".into(), ..<_>::default() })
                },
                "warn  cgroups       n1: none",
            ),
            (|it| it.nodes[0].responding = false, "warn  nodes         n1: not responding"),
        ];
        for (harm, expected) in cases {
            let mut cluster = healthy();
            harm(&mut cluster);
            let (report, worst) = examine(&cluster);
            let remedy = report.lines().skip_while(|line| *line != expected).nth(1);
            assert!(
                remedy.is_some_and(|remedy| remedy.starts_with("     ") && remedy.ends_with('.')),
                "{report}"
            );
            assert_eq!(worst, severity(true, expected.starts_with("FAIL")), "{report}");
        }
    }
}
