//! `PriorityFlags`, `PriorityWeightTRES` and `PriorityUsageResetPeriod`. Figures that are said to be
//! Slurm's were printed by Slurm 24.11 for the same cluster and jobs.

use muster_core::facts::Payer;
use muster_core::policy::priority::fair_shares;
use muster_core::view::{SoftState, ViewBuilder};
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::units::JobId;

use super::priority::Whose;
use crate::accounting::directory::*;
use crate::world::*;

const DAY: u64 = 86_400;

impl World {
    /// What `sprio` is told of a job, for each of its partitions.
    fn factors(&self, job: JobId) -> Vec<PriorityView> {
        let soft_state = SoftState::default();
        ViewBuilder::new(&self.state, &soft_state, self.state.now())
            .priorities(self.state.job(job).unwrap())
    }

    fn configure(&mut self, lines: &str) {
        self.ask(ROOT, Action::Configure(parse(lines))).unwrap();
    }
}

#[test]
fn classic_fair_share_is_slurms() {
    use Whose::*;
    let uid = |whose| if let Member(uid) = whose { Some(uid) } else { None };
    let settings = ["NO_FAIR_TREE", "NO_FAIR_TREE FairShareDampeningFactor=3", "DEPTH_OBLIVIOUS"];
    // Account, its parent or a user, shares, CPU seconds; NormShares; EffectvUsage and FairShare
    // under each of the settings.
    #[rustfmt::skip]
    let rows = [
        ("root", Member(1), None, 2, "1.000000", ["0.047619 0.967532", "0.047619 0.989058", "0.047619 0.967532"]),
        ("arts", Below("root"), Some(30), 0, "0.329670", ["0.404762 0.426975", "0.404762 0.753010", "0.404762 0.426975"]),
        ("arts", Member(2), Some(2), 8, "0.164835", ["0.297619 0.286071", "0.297619 0.658908", "0.196491 0.437681"]),
        ("film", Below("arts"), Some(1), 0, "0.082418", ["0.101190 0.426975", "0.101190 0.753010", "0.000000 1.000000"]),
        ("film", Member(3), Some(1), 0, "0.082418", ["0.101190 0.426975", "0.101190 0.753010", "0.000000 1.000000"]),
        ("music", Below("arts"), Some(1), 0, "0.082418", ["0.261905 0.110508", "0.261905 0.479878", "0.214286 0.164938"]),
        ("music", Member(4), None, 3, "0.082418", ["0.261905 0.110508", "0.261905 0.479878", "0.214286 0.164938"]),
        ("music", Member(5), Some(1), 6, "0.082418", ["0.261905 0.110508", "0.261905 0.479878", "0.214286 0.164938"]),
        ("science", Below("root"), Some(60), 0, "0.659341", ["0.500000 0.591179", "0.500000 0.839279", "0.500000 0.591179"]),
        ("biology", Below("science"), Some(2), 0, "0.263736", ["0.371429 0.376747", "0.371429 0.722243", "0.226050 0.552059"]),
        ("biology", Member(6), Some(1), 1, "0.052747", ["0.093333 0.293322", "0.093333 0.664428", "0.018837 0.780718"]),
        ("genes", Below("biology"), None, 0, "0.263736", ["0.371429 0.376747", "0.371429 0.722243", "0.226050 0.552059"]),
        ("genes", Member(7), Some(3), 7, "0.158242", ["0.289524 0.281337", "0.289524 0.655253", "0.131862 0.561246"]),
        ("genes", Member(8), Some(1), 4, "0.052747", ["0.150476 0.138429", "0.150476 0.517300", "0.062284 0.441107"]),
        ("physics", Below("science"), Some(3), 0, "0.395604", ["0.385714 0.508740", "0.385714 0.798298", "0.214286 0.686977"]),
        ("physics", Member(9), Some(1), 9, "0.079121", ["0.248571 0.113309", "0.248571 0.483899", "0.050032 0.645125"]),
        ("physics", Member(10), Some(4), 0, "0.316484", ["0.308571 0.508740", "0.308571 0.798298", "0.000000 1.000000"]),
        ("zero", Below("root"), Some(0), 0, "0.000000", ["0.047619 0.000000", "0.047619 0.000000", "0.047619 0.000000"]),
        ("zero", Member(11), Some(1), 2, "0.000000", ["0.047619 0.000000", "0.047619 0.000000", "0.047619 0.000000"]),
    ];
    let mut world = World::with("PriorityDecayHalfLife=0");
    for (name, whose, shares, seconds, ..) in rows {
        let edits = match whose {
            Member(uid) => member(uid, name, 1, &[]),
            Below(parent) => account(name, parent, 1, &[]),
        };
        world.edit(ROOT, [edits]).unwrap();
        let own = Association { shares, ..world.association(name, uid(whose)) };
        world.edit(ROOT, [vec![Edit::Association(own)]]).unwrap();
        uid(whose).into_iter().for_each(|uid| world.spend(uid, seconds));
    }
    let waiting = [5, 4, 7, 3, 1].map(|uid| world.submit_as(uid, "t=9999"));
    let priorities = [[11050, 11050, 28133, 42697, 50000], [47987, 47987, 65525, 75300, 79370]];
    let text = |figure: u128| format!("{:.6}", figure as f64 / 1e9);
    for (nth, flags) in settings.into_iter().enumerate() {
        world.configure(&format!(
            "PriorityDecayHalfLife=0 PriorityWeightFairshare=100000 PriorityFlags={flags}"
        ));
        let all = fair_shares(&world.state, world.state.now());
        for (name, whose, _, _, shares, expected) in rows {
            let entry = all[&world.association(name, uid(whose)).id];
            let found = [entry.level_usage, entry.factor.unwrap()].map(text).join(" ");
            assert_eq!(
                (&*text(entry.shares), &*found),
                (shares, expected[nth]),
                "{flags} {name} {whose:?}"
            );
        }
        if let Some(expected) = priorities.get(nth) {
            assert_eq!(waiting.map(|job| world.view(job).priority), *expected);
        }
    }
}

#[test]
fn priorities_by_tres_and_without_normalising_are_slurms() {
    const SITE: &str = "Licenses=solver:4\nPartitionName=best Nodes=g1 PriorityJobFactor=3\n";
    const WEIGHTS: &str = "PriorityWeightJobSize=100000 PriorityWeightPartition=300 PriorityWeightQOS=40 \
        PriorityWeightAssoc=50 PriorityWeightTRES=GRES/gpu=3000,CPU=1000,Mem=2000,Node=-100,\
        License/solver=70,GRES/gpu:a100=10,billing=500";
    let mut world = World::with(SITE);
    world.set_nodes("n[1-2],g[1-2]", update_nodes::Change::Drain);
    world.add_qos(Qos { name: "half".into(), priority: 5, ..Qos::default() });
    world.add_qos(Qos { name: "top".into(), priority: 10, ..Qos::default() });
    for (uid, priority) in [(OWNER, 7), (1, 14)] {
        world.edit(ROOT, [member(uid, "root", 1, &[])]).unwrap();
        let own = Association { priority: Some(priority), ..world.association("root", Some(uid)) };
        world.edit(ROOT, [vec![Edit::Association(own)]]).unwrap();
    }
    let mut typed = spec("p=best q=half gpu=1 L=1 t=3");
    typed.resources.as_mut().unwrap().gpus.as_mut().unwrap().model = "a100".into();
    let submit =
        Submit { spec: Some(typed), payload: Some(Payload::default()), ..Submit::default() };
    let mut jobs = vec![world.state.next_job_id()];
    world.ask(OWNER, Action::Submit(submit)).unwrap();
    let others = ["N=2 c=2 t=10 mem=300", "p=all,best c=3 t=60", "exclusive mem=0"];
    jobs.extend(others.map(|words| world.submit(words)));
    let small =
        "PriorityWeightTRES=Mem=2G,CPU=1k PriorityFavorSmall=yes PriorityWeightJobSize=100000";
    let cases = [
        (WEIGHTS, "", [17787, 38250, 22271, 23285, 16318]),
        (
            WEIGHTS,
            "NO_NORMAL_ALL,SMALL_RELATIVE_TO_TIME",
            [34263, 1_211_450, 65466, 66066, 2_002_466],
        ),
        (small, "NO_NORMAL_TRES,SMALL_RELATIVE_TO_TIME", [91666, 95001, 99583, 99583, 99585]),
    ];
    for (weights, flags, expected) in cases {
        world.configure(&format!("{SITE}{weights}\nPriorityFlags={flags}"));
        let found = jobs.iter().flat_map(|job| world.factors(*job)).map(|it| it.priority);
        assert_eq!(Vec::from_iter(found), expected, "{flags}");
    }
}

#[test]
fn a_weight_for_gpus_puts_their_jobs_first() {
    let mut world = World::with("PriorityWeightTRES=GRES/gpu=1000");
    let jobs = ["", "", "gpu=1"].map(|words| world.submit(&format!("w=g1 c=4 {words}")));
    world.finish(jobs[0], exited(0));
    assert_eq!(world.statuses(jobs), ["Completed", "Resources", "g1"]);
}

#[test]
fn max_tres_gres_adds_gpus_to_the_highest_other_price() {
    for (flags, billing) in [("", 17), ("MAX_TRES", 10), ("MAX_TRES_GRES", 14)] {
        let priced = "PartitionName=priced Nodes=g1 TRESBillingWeights=CPU=1,Mem=0.01,GRES/gpu=5";
        let mut world = World::with(&format!("{priced}\nPriorityFlags={flags}"));
        let job = world.submit("p=priced c=3 mem=400 gpu=2");
        let charge = world.view(job).allocation.unwrap().charge.unwrap();
        assert_eq!(charge.billing_millionths, billing * 1_000_000, "{flags}");
    }
}

#[test]
fn accrue_always_counts_the_time_that_a_job_may_not_start() {
    for (flags, priorities, first) in [("", [1, 1, 0], 2), ("ACCRUE_ALWAYS", [6000, 6000, 0], 1)] {
        let mut world = World::with(&format!(
            "PriorityWeightAge=60000 PriorityMaxAge=10\nPriorityFlags={flags}"
        ));
        let running = world.submit("w=n1 c=4");
        let kept = [&*format!("d=afterany:{running}"), "begin=9000", "hold"];
        let kept = kept.map(|words| world.submit(&format!("w=n1 c=4 {words}")));
        world.wait(60);
        assert_eq!(kept.map(|job| world.view(job).priority), priorities);
        assert_eq!(
            kept.map(|job| world.factors(job).len()),
            priorities.map(|it| usize::from(it > 1))
        );
        let later = world.submit("w=n1 c=4");
        world.wait(60);
        world.finish(running, Outcome { end_ms: world.state.now().0, ..exited(0) });
        assert_eq!(world.status([running, kept[0], later][first]), "n1", "{flags}");
    }
}

#[test]
fn calculate_running_keeps_up_the_priority_of_a_running_job() {
    for (flags, priority, rows) in [("", 1, 0), ("CALCULATE_RUNNING", 5100, 1)] {
        let mut world = World::with(&format!(
            "PriorityWeightAge=60000 PriorityMaxAge=10\nPriorityFlags={flags}"
        ));
        let job = world.submit("");
        world.wait(51);
        let view = world.view(job);
        assert_eq!((view.priority, view.recorded_priority), (priority, Some(1)));
        assert_eq!(world.factors(job).len(), rows);
    }
}

#[test]
fn incr_only_keeps_the_priority_that_a_job_had_before_its_share_fell() {
    for (flags, kept) in [("", 333), ("INCR_ONLY", 1000)] {
        let weights = "PriorityWeightFairshare=1000 PriorityDecayHalfLife=0";
        let mut world = World::with(&format!("{weights}\nPriorityFlags={flags}"));
        world.edit(ROOT, [member(OWNER, "root", 1, &[]), member(1, "root", 1, &[])]).unwrap();
        world.submit_as(1, "w=n1 t=600");
        let old = world.submit("w=n1 c=4");
        world.wait(300);
        assert_eq!(world.view(old).priority, 1000);
        world.submit("w=n2 c=4 t=600");
        world.wait(300);
        let new = world.submit("w=n1 c=4");
        world.wait(300);
        assert_eq!([old, new].map(|job| world.view(job).priority), [kept, 333], "{flags}");
    }
}

#[test]
fn usage_is_reset_as_each_period_begins_except_that_of_a_qos_without_decay() {
    // The clock begins on Thursday, 1 January 1970.
    for (period, days) in
        [("DAILY", 1), ("WEEKLY", 3), ("MONTHLY", 31), ("QUARTERLY", 90), ("YEARLY", 365)]
    {
        let mut world =
            World::with(&format!("PriorityDecayHalfLife=0 PriorityUsageResetPeriod={period}"));
        world.edit(ROOT, [member(OWNER, "root", 1, &[])]).unwrap();
        let flags = vec![qos::Flag::NoDecay.into()];
        world.add_qos(Qos { name: "normal".into(), flags, ..Qos::default() });
        world.spend(OWNER, 100);
        assert_eq!(world.state.next_deadline().unwrap().0 as u64, days * DAY * 1000, "{period}");
        world.wait(days * DAY - 110);
        world.submit("");
        world.wait(9);
        assert_eq!(world.usage("root", None), 109_000);
        world.wait(1);
        world.wait(5);
        assert_eq!(world.usage("root", None), 5000);
        let of_qos = world.state.meters().used(&Payer::Qos("normal".into()), world.state.now());
        assert_eq!(of_qos.get("cpu"), 115_000_000_000);
    }
}

#[test]
fn now_resets_usage_as_the_file_is_applied() {
    let mut world = World::new();
    world.edit(ROOT, [member(OWNER, "root", 1, &[])]).unwrap();
    for left in [0, 10_000] {
        world.spend(OWNER, 10);
        world.configure("PriorityUsageResetPeriod=NOW");
        assert_eq!(world.usage("root", None), left);
    }
}
