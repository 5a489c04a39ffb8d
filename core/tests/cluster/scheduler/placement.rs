//! Which nodes, CPUs and devices a job gets.

use muster_core::decide;

use crate::world::*;

fn share(world: &mut World, words: &str) -> Share {
    let job = world.submit(words);
    world.view(job).allocation.unwrap().shares.remove(0)
}

#[test]
fn constraints_choose_nodes() {
    let lines = "NodeName=a[1-2] CPUs=4 RealMemory=99 Features=old,ib TmpDisk=10\nNodeName=b[1-2] CPUs=4 RealMemory=99 Features=new,ib TmpDisk=20";
    let chosen = [
        ("C=new", Ok("b1")),
        ("N=2 C=ib&new", Ok("b[1-2]")),
        ("N=3 C=old|new", Ok("a[1-2],b1")),
        ("C=old|new&new", Ok("b1")),
        ("C=old|(new&ib)", Ok("a1")),
        ("N=2 x=a1 C=[old|new]", Ok("b[1-2]")),
        ("C=[old*1&new*2]", Ok("a1,b[1-2]")),
        ("N=3 C=new*2", Ok("n1,b[1-2]")),
        ("tmp=15", Ok("b1")),
        ("tmp=25", Err(Code::NoSuchNodes)),
        ("C=old&new", Err(Code::NoSuchNodes)),
        ("N=3 C=[old|new]", Err(Code::NoSuchNodes)),
        ("C=absent", Err(Code::InvalidFeature)),
        ("C=(old", Err(Code::InvalidFeature)),
        ("C=ib|[old|new]", Err(Code::InvalidFeature)),
    ];
    for (words, expected) in chosen {
        let mut world = World::with(lines);
        let asked = world.ask(OWNER, submit(words));
        let nodes = asked.map(|_| world.status(world.state.jobs(..).next().unwrap().id()));
        assert_eq!(nodes.as_deref(), expected.as_deref(), "{words}");
    }
}

#[test]
fn a_job_gets_whole_cores_in_the_tightest_socket_that_holds_it() {
    let mut world =
        World::with("NodeName=big Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=999");
    let cpus =
        ["c=3", "c=6", "c=1", "c=4"].map(|words| share(&mut world, &format!("w=big {words}")).cpus);
    assert_eq!(
        cpus,
        [vec![0, 1, 2, 3], vec![8, 9, 10, 11, 12, 13], vec![14, 15], vec![4, 5, 6, 7]]
    );
}

#[test]
fn what_an_agent_finds_gives_the_cores_and_the_cpus_near_a_gpu() {
    let mut world = World::with("NodeName=box CPUs=8 RealMemory=999 Gres=gpu:2");
    let gpus = [1, 0].map(|domain| FoundGpu { near_domains: vec![domain], ..FoundGpu::default() });
    let hardware = Hardware {
        architecture: String::new(),
        operating_system: String::new(),
        unenforced: String::new(),
        cpus: 8,
        sockets: 1,
        threads_per_core: 2,
        domains: vec![4, 4],
        memory_mib: 999,
        gpus: gpus.into(),
    };
    let hello = Hello { hardware: Some(hardware), ..Hello::default() };
    world.happen(decide::register(&world.state, "box", &hello));
    let shares = ["gpu=1", "gpu=1"].map(|words| share(&mut world, &format!("w=box {words}")));
    assert_eq!(shares.map(|it| (it.gpus, it.cpus)), [(vec![1], vec![0, 1]), (vec![0], vec![4, 5])]);
}

#[test]
fn what_is_kept_for_the_system_is_given_to_no_job() {
    let kept = [("CoreSpecCount=2", vec![0, 1, 4, 5]), ("CpuSpecList=0-1,4", vec![2, 3, 6, 7])];
    for (key, cpus) in kept {
        let line = format!(
            "NodeName=s Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=999 MemSpecLimit=99 {key}"
        );
        let mut world = World::with(&line);
        assert_eq!(world.ask(OWNER, submit("w=s mem=901")), Err(Code::NoSuchNodes));
        let all = share(&mut world, "w=s exclusive mem=0");
        assert_eq!((all.cpus, all.memory_mib), (cpus, 900));
    }
}

#[test]
fn other_resources_are_counted_unless_they_are_shared() {
    let mut world =
        World::with("NodeName=f CPUs=8 RealMemory=999 Gres=fpga:x:1,fpga:y:2,net:no_consume:10");
    let jobs = ["gres=net:10", "gres=net:10", "gres=fpga:y:1", "gres=fpga:2", "gres=fpga"]
        .map(|it| world.submit(it));
    assert_eq!(world.statuses(jobs), ["f", "f", "f", "f", "Resources"]);
    assert_eq!(world.ask(OWNER, submit("gres=fpga:x:2")), Err(Code::NoSuchNodes));
    assert_eq!(world.ask(OWNER, submit("gres=tpu")), Err(Code::InvalidGres));
}

#[test]
fn nodes_and_partitions_are_amended_live() {
    use amend::Subject::{CreatePartition, DeletePartition, UpdateNodes};
    let amend = |subject, pairs: &[(&str, &str)]| {
        let settings =
            pairs.iter().map(|(key, value)| Setting { key: (*key).into(), value: (*value).into() });
        Action::Amend(Amend { subject: Some(subject), settings: settings.collect() })
    };
    let mut world = World::new();
    world.ask(ROOT, amend(UpdateNodes("n[1-2]".into()), &[("weight", "9")])).unwrap();
    world
        .ask(ROOT, amend(CreatePartition("new".into()), &[("Nodes", "g2,n2"), ("Default", "YES")]))
        .unwrap();
    let job = world.submit("");
    assert_eq!(world.status(job), "g2");
    let refusals = [
        (amend(DeletePartition("new".into()), &[]), Code::PartitionInUse),
        (amend(UpdateNodes("n1".into()), &[("CPUs", "9")]), Code::InvalidConfig),
        (amend(CreatePartition("new".into()), &[]), Code::InvalidConfig),
        (amend(CreatePartition("other".into()), &[("LLN", "YES")]), Code::InvalidConfig),
    ];
    for (action, code) in refusals {
        assert_eq!(world.ask(ROOT, action), Err(code));
    }
}

#[test]
fn a_gpu_serves_either_shards_or_one_job() {
    let mut world =
        World::with("GresTypes=gpu,shard\nNodeName=s1 CPUs=8 RealMemory=99 Gres=gpu:2,shard:8");
    let mut gpu_of = |words| share(&mut world, words).shared_gpu;
    assert_eq!([gpu_of("gres=shard:3"), gpu_of("gres=shard:1")], [Some(0), Some(0)]);
    assert_eq!(share(&mut world, "w=s1 gpu=1").gpus, [1]);
    let job = world.submit("gres=shard:1");
    assert_eq!(world.status(job), "Resources");
}

#[test]
fn specialized_cores_are_kept_from_every_job() {
    let mut world = World::with("AllowSpecResourcesUsage=YES");
    let held = share(&mut world, "w=n1 core-spec=1");
    assert_eq!((held.cpus, held.system_cpus), (vec![0, 1, 2], vec![3]));
    let job = world.submit("w=n1");
    assert_eq!(world.status(job), "Resources");
}
