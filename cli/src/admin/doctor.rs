//! `muster doctor`: looks the cluster over, and says what to do about whatever is wrong.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use muster_client::visible::visible;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ClusterQuery, ControllerStatus, Health, NodeView, Stall};
use muster_slurm::syntax::{counted, duration, hostlist};

use super::status::{connect, find_leader};
use super::{Folder, print};

const GIB: u64 = 1 << 30;
/// A disk that will be full sooner is warned of.
const FORECAST_DAYS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Warn,
    Fail,
}

/// What is wrong, and what to do about it.
type Fault = (Grade, String, &'static str);
type Check = fn(&Patient) -> Findings;

const CHECKS: &[(&str, Check)] = &[
    ("quorum", quorum),
    ("leader", leader),
    ("clocks", clocks),
    ("certificates", certificates),
    ("disk space", disks),
    ("fsync", syncs),
    ("cgroups", cgroups),
    ("nodes", nodes),
    ("releases", releases),
];

#[derive(Default)]
struct Patient {
    controllers: Vec<ControllerStatus>,
    nodes: Vec<NodeView>,
    is_configured: bool,
}

#[derive(Default)]
struct Findings {
    /// Each with the hosts that have it.
    faults: BTreeMap<Fault, Vec<String>>,
    /// Said if there are none.
    all_well: String,
}

impl Findings {
    fn well(all_well: impl Into<String>) -> Self {
        Self { all_well: all_well.into(), ..Self::default() }
    }

    fn note(
        &mut self,
        grade: Option<Grade>,
        host: &str,
        what: impl Into<String>,
        cure: &'static str,
    ) {
        if let Some(grade) = grade {
            let hosts = self.faults.entry((grade, what.into(), cure)).or_default();
            hosts.extend((!host.is_empty()).then(|| host.to_owned()));
        }
    }
}

fn grade(is_bad: bool, is_grave: bool) -> Option<Grade> {
    is_grave.then_some(Grade::Fail).or(is_bad.then_some(Grade::Warn))
}

const WARN: Option<Grade> = Some(Grade::Warn);
const FAIL: Option<Grade> = Some(Grade::Fail);

pub fn run(folder: &Folder) -> Result<()> {
    let mut client = connect(folder)?;
    let mut patient = Patient { controllers: client.controllers()?, ..Patient::default() };
    if find_leader(&patient.controllers).is_some_and(|leader| leader.stall.is_none()) {
        let answer = client.read(Subject::Cluster(ClusterQuery::default()))?;
        (patient.nodes, patient.is_configured) = (answer.nodes, !answer.cluster_name.is_empty());
    }
    let (report, worst) = examine(&patient);
    print(report)?;
    ensure!(worst != FAIL, "the cluster needs attention");
    Ok(())
}

fn examine(patient: &Patient) -> (String, Option<Grade>) {
    let (mut lines, mut worst) = (Vec::new(), None);
    for (topic, check) in CHECKS {
        let Findings { faults, all_well } = check(patient);
        lines.extend(faults.is_empty().then(|| format!("ok    {topic:13} {all_well}")));
        for ((grade, what, cure), hosts) in faults.into_iter().rev() {
            let mark = if grade == Grade::Fail { "FAIL" } else { "warn" };
            let hosts = if hosts.is_empty() { String::new() } else { hostlist::fold(hosts) + ": " };
            lines.extend([format!("{mark}  {topic:13} {hosts}{what}"), format!("{:20}{cure}", "")]);
            worst = worst.max(Some(grade));
        }
    }
    (lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))).collect(), worst)
}

impl Patient {
    fn answering(&self) -> impl Iterator<Item = &ControllerStatus> {
        self.controllers.iter().filter(|it| it.role() != Role::Unreachable)
    }

    /// The one whose clock the others are held to.
    fn chief(&self) -> ControllerStatus {
        find_leader(&self.controllers).or(self.answering().next()).cloned().unwrap_or_default()
    }

    fn attending(&self) -> impl Iterator<Item = &NodeView> {
        self.nodes.iter().filter(|node| node.attending)
    }
}

fn quorum(patient: &Patient) -> Findings {
    let (count, leader) = (patient.controllers.len(), find_leader(&patient.controllers));
    let name = leader.map_or("", |leader| &leader.name);
    let mut found = Findings::well(format!("{name} leads, and all {count} controllers answer"));
    let cure =
        "Start the controllers. If most of their disks are lost, see `muster rebuild --help`.";
    found.note(FAIL.filter(|_| leader.is_none()), "", "no controller leads", cure);
    for it in &patient.controllers {
        let (grade, what, cure) = match it.role() {
            Role::Unreachable => {
                (FAIL, "no answer", "Start it, or remove it with `muster revoke`.")
            }
            Role::Learner => (WARN, "no vote yet", "Wait until it has copied the log."),
            _ if leader.is_some_and(|leader| leader.applied > it.applied + 10_000) => {
                (WARN, "far behind the leader", "Look at its disk and its network.")
            }
            _ => continue,
        };
        found.note(grade, &it.name, what, cure);
    }
    let spare = count.saturating_sub(1) / 2;
    let spare = if spare == 0 { "none".into() } else { format!("only {spare}") };
    let what = format!("{} can lose {spare}", counted(count as u64, "controller"));
    let cure = "Run three or five: see `muster token --help`.";
    found.note(grade(count < 3 || count % 2 == 0, false), "", what, cure);
    found
}

fn leader(patient: &Patient) -> Findings {
    let mut found = Findings::well("no controller is stuck");
    for it in patient.answering() {
        if let Some(Stall { lasted_ms, activity, job }) = &it.stall {
            let (on, cure) = match job {
                0 => (String::new(), "Restart that controller."),
                job => (
                    format!(", on job {job}"),
                    "Restart every controller with MUSTER_SET_ASIDE=JOB, and cancel the job.",
                ),
            };
            found.note(
                FAIL,
                &it.name,
                format!("stuck for {} s in {activity}{on}", lasted_ms / 1000),
                cure,
            );
        }
        for job in &it.set_aside {
            found.note(
                FAIL,
                &it.name,
                format!("job {job} is set aside"),
                "Cancel it, and report the bug.",
            );
        }
    }
    found
}

fn clocks(patient: &Patient) -> Findings {
    let (mut found, chief) =
        (Findings::well("all are within 5 s of the leader's"), patient.chief());
    let controllers = patient.answering().map(|it| (&it.name, it.clock_ms - chief.clock_ms));
    let nodes = patient.attending().filter_map(|it| Some((&it.name, it.vitals?.clock_ahead_ms)));
    for (host, ahead_ms) in controllers.chain(nodes) {
        let (off_s, way) = (ahead_ms.abs() / 1000, if ahead_ms > 0 { "ahead" } else { "behind" });
        let cure = "Run NTP there. A controller that is 30 s off cannot lead.";
        found.note(grade(off_s >= 5, off_s >= 30), host, format!("{off_s} s {way}"), cure);
    }
    found
}

fn certificates(patient: &Patient) -> Findings {
    let chief = patient.chief();
    let controllers =
        patient.answering().filter_map(|it| Some((&it.name, it.health?.certificate_expires_ms)));
    let nodes =
        patient.attending().filter_map(|it| Some((&it.name, it.vitals?.certificate_expires_ms)));
    let left_s = |expires_ms: i64| ((expires_ms - chief.clock_ms) / 1000).max(0).unsigned_abs();
    let all = Vec::from_iter(controllers.chain(nodes).map(|(host, it)| (host, left_s(it))));
    let least = all.iter().map(|(_, left)| *left).min().unwrap_or(0);
    let mut found =
        Findings::well(format!("the next to expire has {} left", duration::padded(least)));
    for (host, left) in all {
        let lifetime = chief.certificate_lifetime_s;
        let cure = "It should have been renewed. That host's log says why it was not.";
        let what = format!("it expires within {}", counted(left / 86_400 + 1, "day"));
        found.note(grade(left < lifetime / 3, left < lifetime / 10), host, what, cure);
    }
    found
}

fn disks(patient: &Patient) -> Findings {
    let all = Vec::from_iter(patient.answering().filter_map(|it| Some((it, it.health?))));
    let size = |bytes: u64| format!("{:.1} GiB free", bytes as f64 / GIB as f64);
    let least = all.iter().map(|(_, health)| health.free_bytes).min().unwrap_or(0);
    let days = |health: &Health| health.free_bytes / health.daily_bytes.max(1);
    let lasts = |days: u64| match days {
        3650.. => "for over ten years".to_owned(),
        0 => "for less than a day".to_owned(),
        days => format!("for about {}", counted(days, "day")),
    };
    let shortest = all.iter().map(|(_, health)| days(health)).min().unwrap_or(0);
    let mut found = Findings::well(format!(
        "each controller has at least {}, {}",
        size(least),
        lasts(shortest)
    ));
    for (it, health) in all {
        let (free, is_full) = (health.free_bytes, it.is_out_of_space());
        let is_low = free < (health.disk_bytes / 10).min(10 * GIB) || days(&health) < FORECAST_DAYS;
        let cure =
            "Make room, as with `muster log erase`, and delete nothing in the controller's folder.";
        let what = format!("{}, {}", size(free), lasts(days(&health)));
        found.note(grade(is_low, is_full || free < GIB / 16), &it.name, what, cure);
    }
    found
}

fn syncs(patient: &Patient) -> Findings {
    let all =
        Vec::from_iter(patient.answering().filter_map(|it| Some((&it.name, it.health?.sync_us))));
    let time = |us: u64| format!("{:.1} ms", us as f64 / 1000.0);
    let most = all.iter().map(|(_, us)| *us).max().unwrap_or(0);
    let mut found = Findings::well(format!("a write to the log takes at most {}", time(most)));
    for (host, us) in all {
        let cure = "Every command waits this long. Put the log on a local SSD of its own.";
        found.note(
            grade(us > 50_000, us > 1_000_000),
            host,
            format!("a write takes {}", time(us)),
            cure,
        );
    }
    found
}

fn cgroups(patient: &Patient) -> Findings {
    let mut found = Findings::well("jobs are held to their CPUs and memory");
    for node in patient.attending() {
        let gap = node.hardware.as_ref().map_or("", |it| &it.unenforced);
        let cure = "Run the agent as root, from its systemd unit.";
        found.note(grade(!gap.is_empty(), false), &node.name, gap, cure);
    }
    found
}

fn nodes(patient: &Patient) -> Findings {
    let mut found =
        Findings::well(format!("{} in service", counted(patient.nodes.len() as u64, "node")));
    match (find_leader(&patient.controllers), patient.is_configured) {
        (None, _) => found.note(WARN, "", "not known", "Only a leader can tell."),
        (_, false) => found.note(WARN, "", "none are configured", "Run `muster config apply`."),
        _ => {}
    }
    for node in &patient.nodes {
        let (what, cure) = match &node.outage {
            Some(outage) => (&*outage.reason, "`muster why NODE` says more."),
            None if !node.registered => {
                ("never seen", "Run `muster join` there, and start its agent.")
            }
            None if !node.responding => ("not responding", "Start its agent, or mend its network."),
            None => continue,
        };
        found.note(WARN, &node.name, what, cure);
    }
    found
}

fn releases(patient: &Patient) -> Findings {
    let (chief, controllers) =
        (patient.chief(), patient.answering().map(|it| (&it.name, &it.software)));
    let own = chief.software.clone().unwrap_or_default();
    let mut found =
        Findings::well(format!("all run {}, with format {}", own.version, chief.format));
    for (host, software) in
        controllers.chain(patient.attending().map(|it| (&it.name, &it.software)))
    {
        if let Some(other) = software.as_ref().filter(|it| **it != own) {
            let what = format!("it runs {}, and the leader {}", other.version, own.version);
            found.note(WARN, host, what, "Finish the upgrade.");
        }
    }
    let is_due = found.faults.is_empty() && own.format > chief.format;
    let what = format!("all know format {}, and the log is in {}", own.format, chief.format);
    found.note(grade(is_due, false), "", what, "Run `muster upgrade`, once you will not go back.");
    found
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Hardware, Health, Vitals};

    use super::*;

    fn healthy() -> Patient {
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
        Patient {
            controllers: roles.map(controller).into(),
            nodes: vec![node],
            is_configured: true,
        }
    }

    #[test]
    fn each_fault_is_named_with_its_host_and_its_cure() {
        assert_eq!(examine(&healthy()).1, None);
        let cases: [(fn(&mut Patient), _); 13] = [
            (
                |it| {
                    it.controllers[0].stall =
                        Some(Stall { lasted_ms: 7000, activity: "the scheduler".into(), job: 12 })
                },
                "FAIL  leader        a: stuck for 7 s in the scheduler, on job 12",
            ),
            (
                |it| it.controllers[0].set_aside = vec![12],
                "FAIL  leader        a: job 12 is set aside",
            ),
            (
                |it| it.controllers[1].health.as_mut().unwrap().daily_bytes = 5 * GIB,
                "warn  disk space    b: 50.0 GiB free, for about 10 days",
            ),
            (
                |it| it.controllers[0].set_role(Role::Candidate),
                "FAIL  quorum        no controller leads",
            ),
            (
                |it| it.controllers[1].set_role(Role::Unreachable),
                "FAIL  quorum        b: no answer",
            ),
            (|it| it.controllers.truncate(2), "warn  quorum        2 controllers can lose none"),
            (|it| it.controllers[2].clock_ms = -40_000, "FAIL  clocks        c: 40 s behind"),
            (
                |it| it.nodes[0].vitals.as_mut().unwrap().clock_ahead_ms = 6_000,
                "warn  clocks        n1: 6 s ahead",
            ),
            (
                |it| it.nodes[0].vitals = Some(Vitals::default()),
                "FAIL  certificates  n1: it expires within 1 day",
            ),
            (
                |it| it.controllers[1].health.as_mut().unwrap().free_bytes = GIB,
                "warn  disk space    b: 1.0 GiB free, for about 1 day",
            ),
            (
                |it| it.controllers[1].health.as_mut().unwrap().sync_us = 80_000,
                "warn  fsync         b: a write takes 80.0 ms",
            ),
            (
                |it| {
                    it.nodes[0].hardware =
                        Some(Hardware { unenforced: "none".into(), ..<_>::default() })
                },
                "warn  cgroups       n1: none",
            ),
            (|it| it.nodes[0].responding = false, "warn  nodes         n1: not responding"),
        ];
        for (harm, expected) in cases {
            let mut patient = healthy();
            harm(&mut patient);
            let (report, worst) = examine(&patient);
            let cure = report.lines().skip_while(|line| *line != expected).nth(1);
            assert!(
                cure.is_some_and(|cure| cure.starts_with("     ") && cure.ends_with('.')),
                "{report}"
            );
            assert_eq!(worst, grade(true, expected.starts_with("FAIL")), "{report}");
        }
    }
}
