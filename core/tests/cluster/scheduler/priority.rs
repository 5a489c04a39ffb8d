//! Usage, fair share, and the order that they give.

use std::time::Duration;

use muster_core::policy::decay::remainder;
use muster_core::policy::fair_tree::fair_tree;
use muster_proto::v1::edit::Kind as Edit;

use crate::accounting::directory::*;
use crate::world::*;

const FAIR: &str = "PriorityType=priority/multifactor\nPriorityWeightFairshare=1000\n";

/// An account's own association, with its parent, or a user's.
#[derive(Clone, Copy, Debug)]
pub enum Whose {
    Below(&'static str),
    Member(u32),
}

impl World {
    /// Runs a job of this user on one CPU for `seconds`.
    pub fn spend(&mut self, uid: u32, seconds: u64) {
        let job = self.submit_as(uid, "");
        self.wait(seconds);
        self.finish(job, Outcome { end_ms: self.state.now().0, ..exited(0) });
    }

    pub fn usage(&self, account: &str, uid: Option<u32>) -> u128 {
        fair_tree(&self.state, self.state.now())[&self.association(account, uid).id].usage
    }

    /// Each user's fair-share rank, out of the number of users.
    fn ranks<const N: usize>(&self, users: [(&str, u32); N]) -> [u128; N] {
        let tree = fair_tree(&self.state, self.state.now());
        let count = tree.values().filter(|place| place.factor.is_some()).count() as u128;
        let factor =
            |(account, uid)| tree[&self.association(account, Some(uid)).id].factor.unwrap();
        users.map(|user| factor(user) * count / 1_000_000_000)
    }
}

#[test]
fn an_account_that_is_behind_puts_all_its_users_ahead() {
    let mut world = World::with(FAIR);
    let accounts = [account("a", "root", 3, &[]), account("b", "root", 1, &[])].concat();
    let users = [("a", 1), ("a", 2), ("b", 3), ("b", 4)];
    world
        .edit(ROOT, [accounts, users.map(|(account, uid)| member(uid, account, 1, &[])).concat()])
        .unwrap();
    assert_eq!(world.ranks(users), [5; 4]);
    world.spend(1, 100);
    world.spend(3, 40);
    assert_eq!(world.ranks(users), [3, 4, 1, 2]);
    // Accounts that tie are ranked as one.
    world.spend(2, 20);
    assert_eq!(world.ranks(users), [2, 3, 1, 4]);

    let jobs = [1, 3, 1, 4].map(|uid| world.submit_as(uid, "w=n1 c=4"));
    assert_eq!(world.statuses(jobs), ["n1", "Priority", "Priority", "Resources"]);
}

/// The figures are what Slurm 22.05.8's `sshare` printed for this tree and this usage.
#[test]
fn a_tree_three_deep_is_ranked_as_slurm_ranks_it() {
    use Whose::*;
    let uid = |whose| if let Member(uid) = whose { Some(uid) } else { None };
    const PARENT: u32 = 0;
    // Account, its parent or a user, shares, CPU seconds; EffectvUsage, LevelFS, FairShare.
    #[rustfmt::skip]
    let rows = [
        ("arts", Below("root"), 30, 0, "0.377778 0.872657 -"),
        ("arts", Member(1), 2, 80, "0.470588 1.062500 0.230769"),
        ("film", Below("arts"), 1, 0, "0.000000 - -"),
        ("film", Member(2), 1, 0, "0.000000 - 0.384615"),
        ("film", Member(3), 1, 0, "0.000000 - 0.384615"),
        ("music", Below("arts"), 1, 0, "0.529412 0.472222 -"),
        ("music", Member(4), 1, 60, "0.666667 1.500000 0.076923"),
        ("music", Member(5), PARENT, 30, "0.333333 - 0.153846"),
        ("science", Below("root"), 60, 0, "0.622222 1.059655 -"),
        ("biology", Below("science"), 2, 0, "0.428571 0.933333 -"),
        ("biology", Member(6), 1, 10, "0.083333 2.400000 0.615385"),
        ("genes", Below("biology"), PARENT, 0, "0.916667 - -"),
        ("genes", Member(7), 3, 70, "0.583333 1.028571 0.538462"),
        ("genes", Member(8), 1, 40, "0.333333 0.600000 0.461538"),
        ("physics", Below("science"), 3, 0, "0.571429 1.050000 -"),
        ("lasers", Below("physics"), 4, 0, "0.312500 1.422222 -"),
        ("lasers", Member(9), 1, 0, "0.000000 - 0.923077"),
        ("lasers", Member(10), 1, 50, "1.000000 0.500000 0.846154"),
        ("theory", Below("physics"), 5, 0, "0.687500 0.808081 -"),
        ("theory", Member(11), 1, 20, "0.181818 1.833333 0.769231"),
        ("theory", Member(12), 2, 90, "0.818182 0.814815 0.692308"),
    ];
    let mut world = World::with(
        "PriorityType=priority/multifactor\nPriorityWeightFairshare=10000\nPriorityDecayHalfLife=0",
    );
    for (name, whose, shares, seconds, _) in rows {
        let edits = match whose {
            Member(uid) => member(uid, name, shares, &[]),
            Below(parent) => account(name, parent, shares, &[]),
        };
        world.edit(ROOT, [edits]).unwrap();
        if shares == PARENT {
            let own = Association { shares: None, ..world.association(name, uid(whose)) };
            world.edit(ROOT, [vec![Edit::Association(own)]]).unwrap();
        }
        uid(whose).into_iter().for_each(|uid| world.spend(uid, seconds));
    }
    let tree = fair_tree(&world.state, world.state.now());
    let text = |figure: Option<u128>| {
        figure.map_or("-".into(), |figure| format!("{:.6}", figure as f64 / 1e9))
    };
    for (name, whose, shares, _, expected) in rows {
        let place = tree[&world.association(name, uid(whose)).id];
        let level = Some(place.level).filter(|&it| it < u128::MAX && shares != PARENT);
        let found = [Some(place.level_usage), level, place.factor].map(text).join(" ");
        assert_eq!(found, expected, "{name} {whose:?}");
    }
    let waiting = [4, 7, 12].map(|uid| world.submit_as(uid, "t=9999"));
    assert_eq!(waiting.map(|job| world.view(job).priority), [769, 5384, 6923]);
}

#[test]
fn usage_runs_with_a_job_stops_with_its_suspension_and_outlives_its_user() {
    let mut world = World::with("PriorityDecayHalfLife=0");
    world.edit(ROOT, [account("lab", "root", 1, &[]), member(OWNER, "lab", 1, &[])]).unwrap();
    world.add_qos(Qos {
        name: "normal".into(),
        usage_factor_millionths: Some(500_000),
        ..Qos::default()
    });
    let job = world.submit("c=4");
    for (resume, seconds) in [(false, 10), (true, 100)] {
        world.wait(seconds);
        assert_eq!(world.usage("lab", None), 20_000);
        world.ask(ROOT, Action::Suspend(Suspend { filter: only(job), resume, after: 0 })).unwrap();
    }
    // The job's node reports the end late.
    world.wait(60);
    world.finish(job, Outcome { end_ms: 115_000, ..exited(0) });
    let own = world.association("lab", Some(OWNER));
    world
        .edit(ROOT, [vec![Edit::RemoveAssociation(own.id), Edit::RemovePerson(own.user)]])
        .unwrap();
    assert_eq!(world.usage("root", None), 30_000);
    world.edit(ROOT, [vec![Edit::ResetAssociation(1)]]).unwrap();
    assert_eq!((world.usage("root", None), world.state.next_deadline()), (0, None));
}

#[test]
fn usage_halves_in_a_half_life_however_it_is_divided() {
    for (periods, seconds) in [(1, 3600), (12, 300)] {
        let mut world = World::with("PriorityDecayHalfLife=60");
        world.edit(ROOT, [member(OWNER, "root", 1, &[])]).unwrap();
        let job = world.submit("c=4");
        world.state.advance(muster_slurm::units::Time(250_000));
        world.finish(job, Outcome { end_ms: 250_000, ..exited(0) });
        world.wait(50);
        let before = world.usage("root", None);
        (0..periods).for_each(|_| world.wait(seconds));
        assert!(world.usage("root", None).abs_diff(before / 2) <= 1);
    }
    let left = |minutes| remainder(Duration::from_mins(minutes), Duration::from_mins(90));
    assert_eq!(
        [0, 30, 45, 180, 1 << 40].map(left),
        [1_000_000_000, 793_700_525, 707_106_781, 250_000_000, 0]
    );
}

#[test]
fn each_factor_has_its_weight() {
    let weights = "PriorityType=priority/multifactor\nPriorityMaxAge=100\nPriorityWeightAge=1000\n\
        PriorityWeightJobSize=160\nPriorityWeightPartition=30000\nPriorityWeightQOS=400000\n\
        PartitionName=best Nodes=n1 PriorityJobFactor=3";
    let mut world = World::with(weights);
    world.add_qos(Qos { name: "half".into(), priority: 5, ..Qos::default() });
    world.add_qos(Qos { name: "top".into(), priority: 10, ..Qos::default() });
    world.set_nodes("n[1-2],g[1-2]", update_nodes::Change::Drain);
    let jobs = ["N=4 c=4", "p=best q=half nice=5", "nice=99999"].map(|words| world.submit(words));
    let priorities = |world: &World| jobs.map(|job| world.view(job).priority);
    assert_eq!(priorities(&world), [10_160, 230_020, 1]);
    world.wait(50 * 60);
    assert_eq!(priorities(&world)[0], 10_660);
    world.wait(5000 * 60);
    assert_eq!(priorities(&world)[0], 11_160);
}

#[test]
fn age_lets_a_nice_job_catch_up() {
    let mut world =
        World::with("PriorityType=priority/multifactor\nPriorityMaxAge=100\nPriorityWeightAge=100");
    let [running, old] =
        ["t=600", "nice=10"].map(|words| world.submit(&format!("w=n1 c=4 {words}")));
    world.wait(9 * 60);
    let sooner = world.submit("w=n1 c=4");
    world.wait(2 * 60);
    let later = world.submit("w=n1 c=4");
    for (ending, next) in [(running, sooner), (sooner, old), (old, later)] {
        world.finish(ending, exited(0));
        assert_eq!(world.status(next), "n1");
    }
}

#[test]
fn a_start_records_the_priority_that_the_job_had() {
    let mut world = World::with("PriorityType=priority/multifactor\nPriorityWeightJobSize=1000");
    world.starts_jobs = false;
    let mut backfilled = Vec::new();
    // The job starts alone, as the first of several, and by backfill.
    for batch in [&["w=n1 c=3"][..], &["w=n2 c=4", "w=n1 c=4"], &["w=n1 t=1"]] {
        let jobs = Vec::from_iter(batch.iter().map(|words| world.submit(words)));
        let shown = world.view(jobs[0]).priority;
        let events = world.next_start().unwrap();
        let [event::Kind::JobStarted(started)] = &events[..] else { panic!("{events:?}") };
        assert!(shown > 100);
        assert_eq!(started.priority, Some(shown));
        backfilled.push(started.backfilled);
        world.apply(events);
    }
    assert_eq!(backfilled, [false, false, true]);
}
