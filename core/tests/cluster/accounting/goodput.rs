//! The classes of `sreport cluster goodput`. The usual cluster has 16 CPUs and 4 GPUs.

use muster_core::view::report::{ClusterCapacity, Goodput, kept_for_expedited};
use muster_proto::v1::event::Kind;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::units::{JobId, Time};
use muster_slurm::usage::{Amounts, Period};

use crate::world::*;

/// A world, and its capacity whenever time passed.
struct Site {
    world: World,
    capacities: Vec<(Time, ClusterCapacity)>,
    kept: Vec<(Time, Amounts)>,
}

impl Site {
    fn with(lines: &str) -> Self {
        Self { world: World::with(lines), capacities: Vec::new(), kept: Vec::new() }
    }

    fn wait(&mut self, seconds: u64) {
        self.capacities.push((self.world.state.now(), ClusterCapacity::of(&self.world.state)));
        self.kept.push((self.world.state.now(), kept_for_expedited(&self.world.state)));
        self.world.wait(seconds);
    }

    fn finish(&mut self, job: JobId, cpu_s: u64, gpu_s: Option<u64>, curves: Option<UseCurves>) {
        let gpus = gpu_s.map(|seconds| GpuUsage { busy_ms: seconds * 1000, ..<_>::default() });
        let usage = Some(Usage { user_us: cpu_s * 1_000_000, gpus, ..Usage::default() });
        let (end_ms, curves) = (self.world.state.now().0, curves.map(Box::new));
        self.world.finish(job, Outcome { usage, end_ms, curves, ..exited(0) });
    }

    fn suspend(&mut self, job: JobId, resume: bool) {
        let suspend = Suspend { filter: only(job), resume, ..Suspend::default() };
        self.world.ask(ROOT, Action::Suspend(suspend)).unwrap();
    }

    /// The figures that are not 0, from one second to another.
    #[track_caller]
    fn goodput(&self, tres: &str, since_s: i64, until_s: i64) -> String {
        let state = &self.world.state;
        let period = Period { since: Time(since_s * 1000), until: Time(until_s * 1000) };
        let mut goodput = Goodput::new(state, state.now(), period, &self.capacities, &self.kept);
        state.jobs(..).for_each(|job| goodput.count(job));
        self.world.ended.values().for_each(|job| goodput.count(job));
        let it = goodput.finish().by_tres[tres];
        let figures = [
            ("used", it.used),
            ("idle", it.idle),
            ("fault", it.fault),
            ("preempted", it.preempted),
            ("drained", it.drained),
            ("held", it.held),
            ("free", it.free),
            ("unmeasured", it.unmeasured),
            ("reserved", it.reserved),
            ("over", it.overcommitted),
        ];
        let capacity = ClusterCapacity::over(&self.capacities, period).all[tres];
        let sum = figures[..7].iter().map(|figure| figure.1).sum();
        assert_eq!([sum, it.reported], [capacity; 2]);
        let shown = figures.iter().filter(|it| it.1 > 0).map(|(name, sum)| format!("{name}={sum}"));
        Vec::from_iter(shown).join(" ")
    }
}

#[test]
fn an_allocation_is_used_as_far_as_was_measured_and_a_running_one_wholly() {
    let mut site = Site::with("");
    let job = site.world.submit("w=g1 c=4 gpu=2");
    let unmeasured = site.world.submit("w=g2 gpu=1");
    site.wait(100);
    assert_eq!(site.goodput("cpu", 0, 100), "used=500 free=1100 unmeasured=500");
    site.finish(job, 100, Some(150), None);
    site.finish(unmeasured, 9999, None, None);
    site.wait(100);
    assert_eq!(site.goodput("cpu", 0, 200), "used=200 idle=300 free=2700");
    assert_eq!(site.goodput("cpu", 90, 110), "used=20 idle=30 free=270");
    for tres in ["gres/gpu", "gres/gpu:a100"] {
        assert_eq!(site.goodput(tres, 0, 100), "used=250 idle=50 free=100 unmeasured=100");
    }
}

#[test]
fn use_falls_where_its_curve_has_it() {
    let mut site = Site::with("");
    let job = site.world.submit("c=4");
    site.wait(128);
    let curves =
        UseCurves { period_s: 64, span_ms: 128_000, cpu_ms: vec![256_000], ..<_>::default() };
    site.finish(job, 256, None, Some(curves));
    assert_eq!(site.goodput("cpu", 0, 32), "used=128 free=384");
    assert_eq!(site.goodput("cpu", 32, 128), "used=128 idle=256 free=1152");
}

#[test]
fn lost_attempts_and_nodes_out_of_service_have_their_classes() {
    let mut site = Site::with(
        "PreemptType=preempt/partition_prio\nPartitionName=top Nodes=ALL PriorityTier=2",
    );
    site.world.submit("w=n1 c=2 no-requeue");
    let preempted = site.world.submit("w=n2 c=4 no-requeue");
    site.world.submit("w=g1 c=1");
    site.wait(10);
    site.world.set_nodes("n1", Change::Down);
    site.world.set_nodes("g1", Change::Drain);
    site.world.submit("w=n2 c=4 p=top");
    site.world.backfill();
    site.finish(preempted, 40, None, None);
    site.wait(10);
    assert_eq!(
        site.goodput("cpu", 0, 20),
        "used=60 fault=20 preempted=40 drained=70 free=130 unmeasured=60"
    );
    assert_eq!(site.goodput("gres/gpu", 0, 20), "drained=20 free=60");
}

#[test]
fn only_a_large_job_that_waits_for_others_to_end_holds_anything() {
    let mut site = Site::with("");
    let first = site.world.submit("w=n1 c=4");
    site.world.submit("w=n1 a=1-100");
    site.world.submit("N=2 exclusive hold");
    site.wait(10);
    assert_eq!(site.goodput("cpu", 0, 10), "used=40 free=120 unmeasured=40");
    site.world.submit("N=4 exclusive");
    site.world.submit("N=2 w=n1");
    site.wait(10);
    assert_eq!(site.goodput("cpu", 10, 20), "used=40 held=120 unmeasured=40");

    site.world.starts_jobs = false;
    site.finish(first, 80, None, None);
    site.wait(10);
    assert_eq!(site.goodput("cpu", 20, 30), "free=160");
}

#[test]
fn a_suspended_job_keeps_its_gpus_and_no_cpu_counts_twice() {
    let mut site = Site::with("");
    site.world.set_nodes("n[1-2],g2", Change::Drain);
    let suspended = site.world.submit("c=4 gpu=2");
    site.wait(50);
    site.suspend(suspended, false);
    let other = site.world.submit("c=4");
    site.wait(50);
    site.finish(other, 200, None, None);
    site.suspend(suspended, true);
    site.finish(suspended, 200, Some(100), None);
    assert_eq!(site.goodput("cpu", 0, 100), "used=400 drained=1200");
    assert_eq!(site.goodput("gres/gpu", 0, 100), "used=100 idle=100 drained=200");
    assert_eq!(site.goodput("cpu", 50, 100), "used=200 drained=600 over=100");
}

#[test]
fn a_gpu_counts_once_for_all_its_shards_even_on_a_drained_node() {
    let mut site = Site::with("NodeName=s1 CPUs=4 RealMemory=1000 Gres=gpu:1,shard:4");
    let first = site.world.submit("gres=shard:1");
    site.wait(10);
    site.world.submit("gres=shard:1");
    site.world.set_nodes("s1", Change::Drain);
    site.wait(10);
    site.finish(first, 0, None, None);
    site.wait(10);
    assert_eq!(site.goodput("gres/gpu", 0, 30), "used=30 free=120 unmeasured=30");
}

#[test]
fn what_reservations_leave_unused_is_idle_or_drained_and_counts_once() {
    let mut site = Site::with("");
    let reserve = |name: &str, node: &str, start_ms, maintenance| {
        Kind::Reserved(Reservation {
            name: name.into(),
            nodes: vec![node.into()],
            users: vec![user(OWNER).name],
            start_ms,
            end_ms: 36_000_000,
            flags: Some(ReservationFlags { maintenance, ..<_>::default() }),
            ..Reservation::default()
        })
    };
    site.world.happen(vec![reserve("class", "n1", 0, false), reserve("fix", "n2", 10_000, true)]);
    site.world.submit("R=class");
    site.wait(20);
    assert_eq!(
        site.goodput("cpu", 0, 20),
        "used=20 idle=60 drained=40 free=200 unmeasured=20 reserved=60"
    );
}

#[test]
fn the_capacity_follows_the_configuration() {
    let mut site = Site::with("");
    for lines in ["NodeName=x1 CPUs=8", "NodeName=x1 CPUs=2", ""] {
        site.wait(10);
        site.world.ask(ROOT, Action::Configure(parse(lines))).unwrap();
    }
    site.wait(10);
    assert_eq!(site.goodput("cpu", 5, 40), "free=660");
}

#[test]
fn a_job_that_outlives_a_node_loses_only_that_nodes_time() {
    let mut site = Site::with("");
    let job = site.world.submit("w=g[1-2] N=2 c=4 gpu=2 no-kill");
    site.wait(10);
    site.world.set_nodes("g2", Change::Down);
    site.wait(10);
    site.finish(job, 60, Some(40), None);
    assert_eq!(site.goodput("cpu", 0, 20), "used=60 idle=20 fault=40 drained=40 free=160");
    assert_eq!(site.goodput("gres/gpu:a100", 0, 20), "used=40 fault=20 drained=20");
}

#[test]
fn the_nodes_that_are_kept_for_an_expedited_job_are_held() {
    let mut site = Site::with("");
    let job = site.world.submit("w=g[1-2] N=2 expedite");
    site.world.set_nodes("g2", Change::Down);
    site.world.report("g1", site.world.unit(job, None), exited(1));
    site.wait(10);
    assert_eq!(site.goodput("cpu", 0, 10), "drained=40 held=40 free=80");
    assert_eq!(site.goodput("gres/gpu", 0, 10), "drained=20 held=20");
}

#[test]
fn all_components_are_lost_with_one() {
    let mut site = Site::with("");
    let first = site.world.submit("w=n1 no-requeue : w=n2 c=2 no-requeue");
    site.wait(10);
    site.world.set_nodes("n2", Change::Down);
    site.finish(first, 10, None, None);
    assert_eq!(site.goodput("cpu", 0, 10), "fault=30 free=130");
}
