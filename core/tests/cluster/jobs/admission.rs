//! What is refused, and to whom.

use muster_slurm::limits::{JOBS_PER_COMMAND, NAME_BYTES};

use crate::world::*;

#[test]
fn a_request_that_no_node_can_hold_is_refused() {
    let mut world = World::new();
    let impossible = [
        "c=5",
        "mem=1001",
        "gpu=3",
        "G=5",
        "N=1 n=5",
        "c=2 mem-per-cpu=600",
        "w=n1 gpu=1",
        "c=4294967295 n=4294967295",
    ];
    for words in impossible {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::NoSuchNodes), "{words}");
    }
    for (words, code) in [
        ("w=n9", Code::InvalidNodeName),
        ("w=n1 x=n1", Code::InvalidNodeName),
        ("p=no", Code::InvalidPartition),
        ("n=0", Code::Malformed),
    ] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(code), "{words}");
    }
    assert_eq!(world.state.job_count(), 0);
}

#[test]
fn a_job_beyond_its_partition_waits_unless_limits_are_enforced() {
    let narrow = "PartitionName=one Nodes=n[1-2] MaxNodes=1";
    let beyond = [
        ("t=601", "PartitionTimeLimit", Code::InvalidTimeLimit),
        ("p=one N=2", "PartitionNodeLimit", Code::InvalidNodeCount),
    ];
    for (words, reason, code) in beyond {
        let mut world = World::with(narrow);
        let jobs = [world.submit(words), world.submit("")];
        assert_eq!(world.statuses(jobs), [reason, "n1"]);
        assert_eq!(
            World::with(&format!("{narrow}\nEnforcePartLimits=ALL")).ask(OWNER, submit(words)),
            Err(code)
        );
    }
}

#[test]
fn a_job_larger_than_its_partition_is_refused_unless_it_is_held() {
    for (words, enforced) in [("n=17", Code::TooManyCpus), ("N=5", Code::InvalidNodeCount)] {
        let mut world = World::new();
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::NoSuchNodes));
        let held = world.submit(&format!("{words} hold"));
        assert_eq!(world.status(held), "JobHeldUser");
        assert_eq!(World::with("EnforcePartLimits=ALL").ask(OWNER, submit(words)), Err(enforced));
    }
}

#[test]
fn a_limit_on_memory_per_cpu_adds_cpus() {
    let mut world = World::with("MaxMemPerCPU=100");
    for (words, expected) in
        [("w=n1 mem=250", "n1:1,3,250,0"), ("w=n2 mem-per-cpu=200", "n2:1,2,200,0")]
    {
        let job = world.submit(words);
        assert_eq!(shape(&world.view(job).allocation.unwrap().shares), expected);
    }
}

#[test]
fn sizes_and_counts_have_limits() {
    let mut world = World::with("MaxJobCount=1");
    let named = Submit {
        spec: Some(JobSpec { name: "x".repeat(NAME_BYTES + 1), ..spec("") }),
        payload: Some(Payload::default()),
        ..Submit::default()
    };
    assert_eq!(world.ask(OWNER, Action::Submit(named)), Err(Code::TooLarge));
    world.submit("hold");
    assert_eq!(world.ask(OWNER, submit("")), Err(Code::QueueFull));
}

#[test]
fn only_owners_and_administrators_change_things() {
    let mut world = World::with("PartitionName=staff Nodes=n1 RootOnly=YES");
    let job = world.submit("hold");
    let hold =
        |hold: Hold| Action::SetHold(SetHold { filter: only(job), hold: hold.into(), after: 0 });
    let denied = [
        submit("nice=-1"),
        submit("p=staff"),
        Action::Configure(parse("")),
        Action::UpdateNodes(UpdateNodes::default()),
        hold(Hold::None),
    ];
    for action in denied {
        assert_eq!(world.ask(OWNER + 1, action.clone()), Err(Code::AccessDenied), "{action:?}");
    }
    assert_eq!(world.cancel(OWNER + 1, job), Err(Code::AccessDenied));
    world.ask(OWNER + 1, Action::Cancel(Cancel::default())).unwrap();

    world.ask(ROOT, hold(Hold::Admin)).unwrap();
    for escape in [Hold::None, Hold::User] {
        assert_eq!(world.ask(OWNER, hold(escape)), Err(Code::AccessDenied));
    }
    assert_eq!(world.status(job), "JobHeldAdmin");
    world.cancel(OWNER, job).unwrap();
    assert_eq!((&*world.view(job).reason, world.view(job).priority), ("JobHeldAdmin", 0));
}

#[test]
fn a_large_cancellation_goes_in_parts() {
    let mut world = World::new();
    (0..=JOBS_PER_COMMAND).for_each(|_| _ = world.submit("hold"));
    let mut cancel = |after| match world
        .ask(OWNER, Action::Cancel(Cancel { after, ..Cancel::default() }))
    {
        Ok(reply::Result::JobsChanged(changed)) => (changed.count as usize, changed.resume_after),
        other => panic!("{other:?}"),
    };
    let mut done = 0;
    let last = loop {
        let (count, resume_after) = cancel(done as u64);
        assert!((1..=JOBS_PER_COMMAND).contains(&count));
        let Some(after) = resume_after else { break count };
        done += count;
        assert_eq!(after, done as u64);
    };
    assert_eq!(done + last, JOBS_PER_COMMAND + 1);
}

#[test]
fn all_memory_under_a_limit_per_cpu_takes_and_is_billed_the_cpus_for_it() {
    let lines = "NodeName=big CPUs=8 RealMemory=2000
        PartitionName=cap Nodes=n1,big MaxMemPerCPU=400\nPartitionName=tight Nodes=n2 MaxMemPerCPU=100";
    let mut world = World::with(lines);
    for (expected, billed) in [("n1:1,3,1000,0", 3_000_000), ("big:1,5,2000,0", 5_000_000)] {
        let job = world.submit("p=cap mem=0");
        let Allocation { shares, charge, .. } = world.view(job).allocation.unwrap();
        assert_eq!((&*shape(&shares), charge.unwrap().billing_millionths), (expected, billed));
    }
    assert_eq!(world.ask(OWNER, submit("p=tight mem=0")), Err(Code::NoSuchNodes));
}

#[test]
fn memory_per_cpu_counts_whole_cores() {
    let smt = "NodeName=t Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=1000";
    let mut world = World::with(smt);
    for words in ["w=t N=1 n=7 mem-per-cpu=130", "w=t mem-per-cpu=600"] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::NoSuchNodes), "{words}");
    }
    let job = world.submit("w=t n=3 mem-per-cpu=100");
    assert_eq!(shape(&world.view(job).allocation.unwrap().shares), "t:3,4,400,0");
    let jobs = ["w=t mem-per-cpu=301", "w=t mem-per-cpu=300 t=1"].map(|words| world.submit(words));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["Resources", "t"]);
}

#[test]
fn a_node_without_real_memory_is_shared_only_where_memory_is_not_scheduled() {
    for (parameters, second) in [("CR_CPU_Memory", "Resources"), ("CR_CPU", "bare")] {
        let lines = "NodeName=bare CPUs=4\nPartitionName=bare Nodes=bare";
        let mut world = World::with(&format!("{lines}\nSelectTypeParameters={parameters}"));
        let jobs = ["p=bare mem=0"; 2].map(|words| world.submit(words));
        assert_eq!(world.statuses(jobs), ["bare", second]);
        for words in ["p=bare mem=100", "mem=1001"] {
            assert_eq!(world.ask(OWNER, submit(words)), Err(Code::NoSuchNodes), "{words}");
        }
    }
    let mut world = World::with("NodeName=big CPUs=4 RealMemory=2000\nSelectTypeParameters=CR_CPU");
    let jobs = ["mem=1000", "mem=1000", "mem=1001"].map(|words| world.submit(words));
    assert_eq!(world.statuses(jobs), ["n1", "n1", "big"]);
}
