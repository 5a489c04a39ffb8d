//! Generates the commands that change existing jobs, and those that change the cluster.

use muster_proto::v1::erase::Whose;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::reserve::{End, Wanted, Where};
use muster_proto::v1::signal::Scope;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Amend, Cancel, Config, Done, Erase, Hold, JobChange, JobFilter, JobRemarks, NameChange, Notify,
    Requeue, Reserve, SetHold, Setting, Signal, Suspend, TaskRange, Tasks, UpdateJobs, UpdateNodes,
    amend, partition_config,
};

use super::{WorkloadInputs, named};
use crate::sim::site::{USERS, user};
use crate::sim::{NODES, pick};

impl WorkloadInputs {
    /// As [`jobs`](Self::jobs), or some tasks of an array.
    fn jobs_or_tasks(&mut self) -> Option<JobFilter> {
        let Some(array) = self.array().filter(|_| self.one_in(3)) else { return self.jobs() };
        let first = self.rng.u32(..5);
        let ranges = vec![TaskRange { first, last: first + self.rng.u32(..3), step: 1 }];
        Some(JobFilter { tasks: vec![Tasks { array, ranges }], ..JobFilter::default() })
    }
}

pub fn cancel(draw: &mut WorkloadInputs) -> Cancel {
    let scope = pick(&mut draw.rng, &[Scope::Steps, Scope::Script, Scope::Everything]).into();
    let signal = Signal { number: pick(&mut draw.rng, &[9, 10]), scope };
    let step = draw.one_in(4).then_some(0);
    let filter =
        if step.is_some() { named([draw.own_job(|_| true)]) } else { draw.jobs_or_tasks() };
    Cancel { filter, signal: draw.one_in(3).then_some(signal), step, ..Cancel::default() }
}

pub fn set_hold(draw: &mut WorkloadInputs) -> SetHold {
    let hold = pick(&mut draw.rng, &[Hold::None, Hold::None, Hold::User, Hold::Admin]);
    SetHold { filter: draw.jobs_or_tasks(), hold: hold.into(), after: 0 }
}

pub fn requeue(draw: &mut WorkloadInputs) -> Requeue {
    let hold =
        pick(&mut draw.rng, &[Hold::None, Hold::None, Hold::Requeued, Hold::RequeuedSpecial]);
    let filter =
        if draw.one_in(3) { named([draw.own_job(|_| true)]) } else { draw.jobs_or_tasks() };
    Requeue { filter, hold: hold.into(), only_incomplete: draw.one_in(4), ..Requeue::default() }
}

pub fn suspend(draw: &mut WorkloadInputs) -> Suspend {
    let resume = draw.rng.bool();
    let job = draw.own_job(|_| true);
    draw.mostly_as_root();
    Suspend { filter: named([job]).filter(|_| !resume), resume, after: 0 }
}

pub fn update_jobs(draw: &mut WorkloadInputs) -> UpdateJobs {
    let mut filter =
        if draw.one_in(3) { named([draw.own_job(|_| true)]) } else { draw.jobs_or_tasks() };
    let field = match draw.rng.u32(..9) {
        0 => Field::Comment("edited".into()),
        1 => Field::TimeLimitMinutes(draw.rng.u32(1..4)),
        2 => Field::AddMinutes(draw.rng.i32(-1..2)),
        3 => Field::ArrayThrottle(draw.rng.u32(..3)),
        4 => Field::Nice(draw.rng.i32(..200).max(-1)),
        5 => Field::Partitions("gpu".into()),
        6 => Field::BeginMs(draw.now_ms + draw.rng.i64(..2000).max(0)),
        7 => Field::Dependency(String::new()),
        // A job may depend only on an older submission, so that no two jobs come to wait for each other.
        _ => {
            let family = draw.rng.choice(&draw.families).copied().unwrap_or(1);
            let older = draw.families.iter().copied().rfind(|older| *older < family);
            filter = named([family]);
            Field::Dependency(format!("afterany:{}", older.unwrap_or(family)))
        }
    };
    UpdateJobs { filter, changes: vec![JobChange { field: Some(field) }], after: 0 }
}

pub fn update_nodes(draw: &mut WorkloadInputs) -> UpdateNodes {
    use Change::{Down, Drain, Fail, Future, Resume, Undrain};
    let (drain, down) = pick(&mut draw.rng, &[(Drain, Down), (Drain, Down), (Fail, Future)]);
    let change: i32 = pick(&mut draw.rng, &[drain, down, Resume, Resume, Resume, Undrain]).into();
    let nodes = pick(&mut draw.rng, &NODES).to_owned();
    let resume_after_s = (change == i32::from(drain) && draw.one_in(3)).then_some(2);
    let comment = draw.one_in(4).then(|| "rack 4".into());
    UpdateNodes {
        nodes,
        change,
        reason: "maintenance".to_owned(),
        resume_after_s,
        comment,
        ..UpdateNodes::default()
    }
}

pub fn top(draw: &mut WorkloadInputs) -> u64 {
    draw.mostly_as_root();
    draw.job()
}

pub fn notify(draw: &mut WorkloadInputs) -> Notify {
    Notify { filter: named([draw.own_job(|_| true)]), text: "save your work".into(), after: 0 }
}

pub fn remark(draw: &mut WorkloadInputs) -> JobRemarks {
    let admin_comment = draw.one_in(3).then(|| "refund".into());
    let job = draw.job();
    draw.mostly_as_root();
    JobRemarks { job, admin_comment, extra: Some("late".into()), ..JobRemarks::default() }
}

/// No change made by `configure`, `amend` or `reserve` lets the order of arrival decide whether a
/// submission is accepted, except that a refused submission stays refused.
pub fn configure(draw: &mut WorkloadInputs) -> Config {
    let mut config = Config::clone(&draw.config);
    match draw.rng.u32(..8) {
        0 => config.node_timeout_s += 3,
        1 => config.partitions[1].set_state(partition_config::State::Down),
        2 => (config.nodes[0].cpus, config.nodes[0].sockets) = (4, 4),
        3 => {
            config.nodes.remove(0);
            config.partitions[0].nodes.remove(0);
        }
        4 => config.backfill = false,
        5 => config.submit_filter = "/filter".into(),
        6 => config.return_to_service_level = Some(draw.rng.u32(1..3)),
        _ => config.mpi_ports = Some(muster_proto::v1::PortRange { first: 12_000, last: 12_005 }),
    }
    if draw.rng.bool() {
        config.script_retention_s = None;
        config.min_job_age_s = draw.rng.u32(1..4);
        config.keeps_environments = draw.one_in(4);
        config.drops_scripts = draw.one_in(3);
    }
    config
}

pub fn amend(draw: &mut WorkloadInputs) -> Amend {
    let (subject, key, value) = match draw.rng.u32(..5) {
        0 => (amend::Subject::UpdateNodes("n1".into()), "Weight", "9"),
        1 => (amend::Subject::UpdatePartition("gpu".into()), "State", "DOWN"),
        // These limits move every group and bar no job.
        2 => (amend::Subject::UpdatePartition("all".into()), "MaxNodes", "4"),
        3 => (amend::Subject::UpdatePartition("all".into()), "MaxNodes", "5"),
        _ => (amend::Subject::UpdatePartition("gpu".into()), "State", "UP"),
    };
    Amend {
        subject: Some(subject),
        settings: vec![Setting { key: key.into(), value: value.into() }],
    }
}

pub fn reserve(draw: &mut WorkloadInputs) -> Reserve {
    draw.mostly_as_root();
    let start_ms = draw.now_ms + draw.rng.i64(0..1500);
    let end = Some(End::EndMs(start_ms + draw.rng.i64(200..4000)));
    if let Some(name) = draw.reservation().filter(|_| draw.one_in(4)) {
        return Reserve { name, end, ..Reserve::default() };
    }
    let names = USERS[..4].iter().map(|uid| user(*uid).name).collect();
    Reserve {
        name: format!("r{}", draw.rng.u64(..)),
        create: true,
        start_ms: Some(start_ms),
        end,
        r#where: Some(Where::Nodes(pick(&mut draw.rng, &["n1", "n2", "n[2-3]"]).into())),
        users: Some(NameChange { names, ..NameChange::default() }),
        maintenance: Some(draw.one_in(4)),
        ignore_jobs: Some(!draw.one_in(4)),
        magnetic: draw.one_in(4).then_some(true),
        cores: draw.one_in(4).then(|| Wanted { count: 1, is_per_node: true, model: String::new() }),
        ..Reserve::default()
    }
}

pub fn unreserve(draw: &mut WorkloadInputs) -> String {
    draw.mostly_as_root();
    draw.reservation().unwrap_or_default()
}

pub fn erase(draw: &mut WorkloadInputs) -> Erase {
    draw.mostly_as_root();
    let owner = user(pick(&mut draw.rng, &USERS));
    let whose = match draw.rng.u32(..7) {
        0 => Whose::Environments(Done {}),
        1..3 => Whose::User(owner),
        _ => Whose::Job(draw.job()),
    };
    Erase { whose: Some(whose) }
}
