//! What a dry run says, and that the real command then does it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use muster_core::facts::Job;
use muster_core::view::{BareHost, NodePresence, rehearse};
use muster_proto::v1::affected_jobs::Effect;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::limit::Kind as LimitKind;
use muster_slurm::cost::CostGauge;
use muster_slurm::syntax::array;
use muster_slurm::units::JobId;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::accounting::directory::{ENFORCED, account, limit, member};
use crate::world::*;

const OTHER: u32 = 1001;
const FULL: &str = "N=4 c=4";
const BY_QOS: &str = "PriorityType=priority/multifactor\nPriorityWeightQOS=1000\n";

impl World {
    fn rehearse(&self, uid: u32, action: Action) -> Result<Rehearsal, Code> {
        let (state, soft_state) = (&self.state, &self.soft_state());
        rehearse(&BareHost, state, soft_state, state.now(), &user(uid), vec![action])
            .map_err(|refusal| refusal.code())
    }

    /// Each effect as `EFFECT COUNT: ID DETAIL, ...`.
    #[track_caller]
    fn effects(&self, uid: u32, action: Action) -> Vec<String> {
        let row = |job: &AffectedJob| match job.place_after {
            0 => format!("{} {}", job.id, job.detail).trim_end().to_owned(),
            after => format!("{} {}>{after}", job.id, job.place_before),
        };
        let list = |list: &AffectedJobs| {
            let hidden = (list.hidden > 0).then(|| format!("{} hidden", list.hidden));
            let rows = Vec::from_iter(list.jobs.iter().map(row).chain(hidden)).join(", ");
            format!("{:?} {}: {rows}", list.effect(), list.count).trim_end().to_owned()
        };
        self.rehearse(uid, action).unwrap().affected.iter().map(list).collect()
    }

    fn editing(&self, edits: Vec<Edit>) -> Action {
        let edits = edits.into_iter().map(|kind| muster_proto::v1::Edit { kind: Some(kind) });
        let revision = self.state.directory().revision;
        Action::EditDirectory(Edits { revision, edits: edits.collect() })
    }
}

fn cancel(filter: Option<JobFilter>) -> Action {
    Action::Cancel(Cancel { filter, ..Cancel::default() })
}

fn all_of(uid: u32) -> Option<JobFilter> {
    Some(JobFilter { uids: vec![uid], ..JobFilter::default() })
}

fn configure(lines: &str) -> Action {
    Action::Configure(parse(lines))
}

fn qos(name: &str, priority: u32) -> Qos {
    Qos { name: name.into(), priority, ..Qos::default() }
}

/// Two users in one account, and the QOS `long`.
fn lab(lines: &str) -> World {
    let mut world = World::with(&format!("{ENFORCED}{lines}"));
    let members = [OWNER, OTHER].map(|uid| member(uid, "lab", 1, &[])).concat();
    world.edit(ROOT, [account("lab", "root", 1, &[]), members]).unwrap();
    world.add_qos(qos("long", 0));
    world
}

#[test]
fn a_cancellation_starts_some_strands_others_and_only_shifts_the_rest() {
    let mut world = World::new();
    let running = world.submit(FULL);
    world.submit_as(OTHER, "a=0-9 c=4");
    world.submit_as(OTHER, "d=afterok:1");
    (0..3).for_each(|_| _ = world.submit_as(OTHER, FULL));
    assert_eq!(
        world.effects(OWNER, cancel(only(running))),
        [
            "Cancelled 1: 1 running",
            "Started 4: 2_[0-3]",
            "Blocked 1: 3 DependencyNeverSatisfied",
            "MovedUp 3:"
        ]
    );
    assert_eq!(
        world.effects(OTHER, cancel(some(JobId(2), "4-5,9"))),
        ["Cancelled 3: 2_[4-5,9] pending", "MovedUp 3:"]
    );
}

#[test]
fn dependents_that_the_site_kills_are_named() {
    let mut world = World::with("DependencyParameters=kill_invalid_depend");
    let first = world.submit("hold");
    _ = ["d=afterok:1", "d=afterok:2", "d=afternotok:1"].map(|words| world.submit(words));
    assert_eq!(
        world.effects(OWNER, cancel(only(first))),
        [
            "Cancelled 1: 1 pending",
            "Ended 2: 2 DependencyNeverSatisfied, 3 DependencyNeverSatisfied",
            "Started 1: 4"
        ]
    );
}

#[test]
fn what_would_happen_anyway_is_left_out() {
    let mut world = World::new();
    let leaving = world.submit(FULL);
    let [_, _, held] = [FULL, "t=600", "hold"].map(|words| world.submit(words));
    world.cancel(OWNER, leaving).unwrap();
    assert_eq!(world.effects(OWNER, cancel(only(held))), ["Cancelled 1: 4 pending"]);
}

#[test]
fn a_job_that_was_about_to_start_may_lose_its_turn() {
    let mut world = lab(BY_QOS);
    world.starts_jobs = false;
    world.submit(FULL);
    world.submit(&format!("{FULL} q=long"));
    let raise = world.editing(vec![Edit::Qos(qos("long", 10))]);
    assert_eq!(world.effects(ROOT, raise), ["Started 1: 2", "Delayed 1: 1"]);
}

#[test]
fn a_new_limit_blocks_even_held_jobs_and_lifting_it_frees_them() {
    let partition = |minutes| format!("PartitionName=p Nodes=ALL MaxTime={minutes}");
    let mut world = World::with(&partition(100));
    world.submit(FULL);
    _ = ["p=p t=90", "p=p t=90 hold", "p=p t=5"].map(|words| world.submit(words));
    assert_eq!(
        world.effects(ROOT, configure(&partition(10))),
        ["Blocked 2: 2 PartitionTimeLimit, 3 PartitionTimeLimit", "MovedUp 1:"]
    );
    world.ask(ROOT, configure(&partition(10))).unwrap();
    assert_eq!(
        world.effects(ROOT, configure(&partition(100))),
        ["Unblocked 2: 2, 3 JobHeldUser", "MovedBack 1:"]
    );
}

#[test]
fn a_limit_on_running_jobs_holds_back_and_a_spent_budget_ends_them() {
    let mut world = lab("");
    _ = [FULL, ""].map(|words| world.submit(words));
    let with = |limit| world.editing(member(OWNER, "lab", 1, &[limit]));
    let one_job = with(limit(LimitKind::MaxJobs, "", 1));
    let one_minute = with(limit(LimitKind::GrpWall, "", 1));
    assert_eq!(world.effects(ROOT, one_job), ["Blocked 1: 2 AssocMaxJobsLimit"]);
    world.wait(120);
    assert_eq!(
        world.effects(ROOT, one_minute),
        ["Ended 1: 1 GrpWall or GrpTRESMins is used up", "Blocked 1: 2 AssocGrpWallLimit"]
    );
}

#[test]
fn a_priority_reorders_only_jobs_that_compete_for_nodes() {
    let mut world =
        lab(&format!("{BY_QOS}PartitionName=n Nodes=n[1-2]\nPartitionName=g Nodes=g[1-2]"));
    world.submit(FULL);
    _ = ["p=n", "p=g", "p=n a=0-2", "p=g q=long"].map(|words| world.submit(words));
    let raise = world.editing(vec![Edit::Qos(qos("long", 10))]);
    // The partition `all` joins the other two.
    assert_eq!(
        world.effects(ROOT, raise.clone()),
        ["Overtaking 1: 5 6>1", "Overtaken 5: 3 2>3, 2 1>2, 4_[0-2] 3>4"]
    );

    let mut apart = world.state.config().clone();
    apart.partitions[0].nodes.clear();
    world.ask(ROOT, Action::Configure(apart)).unwrap();
    assert_eq!(world.effects(ROOT, raise), ["Overtaking 1: 5 2>1", "Overtaken 1: 3 1>2"]);
}

#[test]
fn preemption_is_followed_past_its_grace_time() {
    let tiers = |tier| {
        format!(
            "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
             PartitionName=low Nodes=ALL GraceTime=60\nPartitionName=high Nodes=ALL PriorityTier={tier}"
        )
    };
    let mut world = World::with(&tiers(1));
    world.submit(&format!("p=low {FULL}"));
    world.submit(&format!("p=high {FULL}"));
    assert_eq!(
        world.effects(ROOT, configure(&tiers(9))),
        ["Preempted 1: 1 requeued", "Started 1: 2"]
    );
}

#[test]
fn a_job_starts_only_on_a_node_that_could_be_given_it() {
    let unchecked = Some(Vitals { is_unchecked: true, ..Vitals::default() });
    for (lines, attending, vitals, starts) in [
        ("", true, unchecked, true),
        ("", false, None, false),
        ("HealthCheckProgram=/check\nHealthCheckInterval=60", true, unchecked, false),
    ] {
        let mut world = World::with(lines);
        let [running, _] = [FULL; 2].map(|words| world.submit(words));
        let mut soft_state = world.soft_state();
        soft_state
            .presence
            .insert("n1".into(), NodePresence { attending, responding: true, vitals });
        let (state, actions) = (&world.state, vec![cancel(only(running))]);
        let rehearsal = rehearse(&BareHost, state, &soft_state, state.now(), &user(ROOT), actions);
        assert_eq!(listed(&rehearsal.unwrap(), &[Effect::Started]).len(), usize::from(starts));
    }
}

#[test]
fn hidden_jobs_are_only_counted_and_rights_are_the_commands() {
    let mut world = World::with("PrivateData=jobs");
    let own = world.submit(FULL);
    let others = world.submit_as(OTHER, "a=0-1");
    world.submit("");
    assert_eq!(
        world.effects(OWNER, cancel(only(own))),
        ["Cancelled 1: 1 running", "Started 3: 3, 2 hidden"]
    );
    assert_eq!(world.effects(OWNER, cancel(all_of(OTHER))), [""; 0]);
    let denied = world.rehearse(OWNER, cancel(only(others))).unwrap();
    let Some(reply::Result::JobsChanged(changed)) = &denied.replies[0].result else { panic!() };
    assert_eq!(changed.refusals[0].code(), Code::AccessDenied);
    assert_eq!(world.rehearse(OWNER, configure("")), Err(Code::AccessDenied));
    assert_eq!(world.rehearse(OWNER, submit("")), Err(Code::Disabled));
}

#[test]
fn a_long_queue_has_short_lists_and_a_linear_cost() {
    let cost = |count: u64| {
        let mut world = World::new();
        world.submit(FULL);
        for _ in 0..count {
            _ = [OWNER, OTHER].map(|uid| world.submit_as(uid, FULL));
        }
        let gauge = CostGauge::start();
        let affected = world.rehearse(ROOT, cancel(all_of(OTHER))).unwrap().affected;
        let sizes =
            Vec::from_iter(affected.iter().map(|it| (it.effect(), it.count, it.jobs.len())));
        assert_eq!(sizes, [(Effect::Cancelled, count, 50), (Effect::MovedUp, count - 1, 0)]);
        gauge.read().0
    };
    let (small, large) = (cost(100), cost(1000));
    assert!(large <= 12 * small, "{small}, and {large} for ten times the jobs");
}

/// A job's id or its array's, and its index or 0.
type Task = (u64, u32);

fn tasks_of(job: &Job) -> Vec<Task> {
    let indexes = job.part.as_ref().map_or(vec![0], |part| part.tasks.iter().collect());
    indexes.into_iter().map(|index| (job.submitted_id().0, index)).collect()
}

/// The tasks that a rehearsal lists under some effects, each with its detail.
fn listed(rehearsal: &Rehearsal, effects: &[Effect]) -> BTreeMap<Task, String> {
    let lists = rehearsal.affected.iter().filter(|list| effects.contains(&list.effect()));
    let each = lists.flat_map(|list| &list.jobs).flat_map(|row| {
        let (id, offset) = row.id.split_once('+').unwrap_or((&row.id, "0"));
        let (id, tasks) = array::parse_id(id).unwrap();
        let id = id.0 + offset.parse::<u64>().unwrap();
        let indexes = tasks.map_or(vec![0], |tasks| tasks.iter().collect());
        indexes.into_iter().map(move |index| ((id, index), row.detail.clone()))
    });
    each.collect()
}

impl World {
    /// Whether each live task is pending, and its status.
    fn live_tasks(&self) -> BTreeMap<Task, (bool, String)> {
        let each = self.state.jobs(..).flat_map(|job| {
            let status = (job.is_pending(), self.status(job.id()));
            tasks_of(job).into_iter().map(move |task| (task, status.clone()))
        });
        each.collect()
    }

    /// Lets the nodes end the jobs that are being stopped and then schedules, until neither has more to
    /// do. Returns the tasks that started, and those whose runs ended.
    fn run_on(&mut self) -> [BTreeSet<Task>; 2] {
        let [mut started, mut stopped] = [BTreeSet::new(), BTreeSet::new()];
        let running = |world: &Self| {
            BTreeSet::from_iter(world.state.running().map(|job| (job.attempt, tasks_of(job)[0])))
        };
        loop {
            let is_stopping = |job: &&Job| job.running().unwrap().progress.stop.is_some();
            let stopping = self.state.running().find(is_stopping).cloned();
            if let Some(job) = stopping {
                stopped.extend(tasks_of(&job));
                self.finish(job.id(), Outcome { signal: 15, ..exited(0) });
            } else if let Some(events) = self.next_start() {
                let before = running(self);
                self.happen(events);
                started.extend(running(self).difference(&before).map(|(_, task)| *task));
            } else {
                return [started, stopped];
            }
        }
    }
}

const SIZES: &[&str] = &["c=4", "c=4 N=2", "c=2 a=0-3", "c=3 gpu=2", "c=4 p=side"];
const WORDS: &[&str] =
    &["t=20", "t=200", "q=long", "q=long t=5", "hold", "d=afterok:2", "d=afterany:3"];

fn site(side: &str) -> String {
    format!(
        "{BY_QOS}PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n\
         PartitionName=side Nodes=n[1-2] {side}\n"
    )
}

fn command(world: &World, choice: usize) -> Action {
    let side = |keys| configure(&format!("{ENFORCED}{}", site(keys)));
    let limited = |kind, value| world.editing(member(OWNER, "lab", 1, &[limit(kind, "", value)]));
    match choice {
        0 => cancel(all_of(OWNER)),
        1 => cancel(only(JobId(2))),
        2 => cancel(some(JobId(3), "0,2")),
        3 => side("MaxTime=30"),
        4 => side("PriorityTier=9"),
        5 => side("State=DOWN"),
        6 => side(""),
        7 => limited(LimitKind::MaxJobs, 1),
        8 => limited(LimitKind::MaxWall, 30),
        _ => world.editing(vec![Edit::Qos(qos("long", 10))]),
    }
}

#[test]
fn a_rehearsal_agrees_with_what_then_happens() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 32,
        ..ProptestConfig::default()
    };
    let words = (prop::sample::select(SIZES), prop::sample::subsequence(WORDS, 0..3));
    let jobs = (any::<bool>(), words, prop::bool::weighted(0.1));
    let seen = RefCell::new(BTreeSet::new());
    let inputs = (prop::collection::vec(jobs, 8..16), prop::collection::vec(0..10usize, 4..8));
    proptest!(config, |((jobs, choices) in inputs)| {
        let mut world = lab(&site(""));
        world.starts_jobs = false;
        for (is_other, (size, words), is_heterogeneous) in jobs {
            let other_component = if is_heterogeneous { " : c=2" } else { "" };
            let words = format!("{size} {}{other_component}", words.join(" "));
            let _ = world.ask(if is_other { OTHER } else { OWNER }, submit(&words));
            world.run_on();
        }
        for choice in choices {
            let action = command(&world, choice);
            let rehearsal = world.rehearse(ROOT, action.clone()).unwrap();
            seen.borrow_mut().extend(rehearsal.affected.iter().map(AffectedJobs::effect));
            let said = |effects: &[Effect]| BTreeSet::from_iter(listed(&rehearsal, effects).into_keys());

            let before = world.live_tasks();
            let _ = world.ask(ROOT, action);
            let [started, stopped] = world.run_on();
            let after = world.live_tasks();
            let gone = before.keys().filter(|task| !after.contains_key(task)).copied();
            prop_assert_eq!(said(&[Effect::Started]), started);
            prop_assert_eq!(
                said(&[Effect::Cancelled, Effect::Preempted, Effect::Ended]),
                BTreeSet::from_iter(gone.chain(stopped))
            );

            let is_in_line = |status: &str| ["Priority", "Resources"].contains(&status);
            let blocked = listed(&rehearsal, &[Effect::Blocked]);
            let unblocked = said(&[Effect::Unblocked]);
            for (task, (_, status)) in after.iter().filter(|(_, (is_pending, _))| *is_pending) {
                match (is_in_line(&before[task].1), is_in_line(status)) {
                    (true, true) => prop_assert!(!blocked.contains_key(task) && !unblocked.contains(task)),
                    (true, false) => prop_assert_eq!(blocked.get(task), Some(status)),
                    (false, true) => prop_assert!(unblocked.contains(task), "{task:?}"),
                    (false, false) => {}
                }
            }
        }
    });
    use Effect::*;
    let wanted =
        [Cancelled, Preempted, Started, Blocked, Unblocked, Overtaking, Overtaken, MovedUp];
    assert!(seen.borrow().is_superset(&wanted.into()), "only {seen:?}");
}
