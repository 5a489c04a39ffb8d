//! Limits on associations and QOS, and what jobs are billed.

use muster_core::decide;
use muster_proto::v1::limit::Kind::*;
use muster_proto::v1::qos::Flag;

use crate::accounting::directory::*;
use crate::world::*;

const PARTITION: &str =
    "PartitionName=part Nodes=ALL QOS=part DefaultTime=60\nPartitionName=endless Nodes=ALL\n";

/// Limits on the account, the user, the job's QOS and the partition's.
fn limited(limits: [&[Limit]; 4], flags: &[Flag]) -> World {
    enforcing("AccountingStorageEnforce=safe,qos\n", limits, flags)
}

fn enforcing(
    line: &str,
    [on_account, on_user, on_qos, on_partition]: [&[Limit]; 4],
    flags: &[Flag],
) -> World {
    let mut world = World::with(&format!("{line}{PARTITION}"));
    world
        .edit(
            ROOT,
            [
                account("lab", "root", 1, on_account),
                member(OWNER, "lab", 1, on_user),
                member(7, "lab", 1, &[]),
            ],
        )
        .unwrap();
    let flags = flags.iter().map(|flag| (*flag).into()).collect();
    world.add_qos(Qos { name: "normal".into(), limits: on_qos.into(), flags, ..Qos::default() });
    world.add_qos(Qos { name: "part".into(), limits: on_partition.into(), ..Qos::default() });
    world
}

#[test]
fn each_limit_holds_a_second_job_back_with_its_own_reason() {
    let cases = [
        (GrpJobs, "", 1, "AssocGrpJobsLimit", "QOSGrpJobsLimit"),
        (GrpWall, "", 29, "AssocGrpWallLimit", "QOSGrpWallLimit"),
        (GrpTres, "cpu", 2, "AssocGrpCpuLimit", "QOSGrpCpuLimit"),
        (GrpTres, "mem", 29, "AssocGrpMemLimit", "QOSGrpMemLimit"),
        (GrpTres, "gres/gpu:a100", 2, "AssocGrpGRES", "QOSGrpGRES"),
        (GrpTres, "billing", 2, "AssocGrpBilling", "QOSGrpBilling"),
        (GrpTresMins, "cpu", 49, "AssocGrpCPUMinutesLimit", "QOSGrpCPUMinutesLimit"),
        (GrpTresRunMins, "mem", 499, "AssocGrpMemRunMinutes", "QOSGrpMemoryRunMinutes"),
        (MaxJobs, "", 1, "AssocMaxJobsLimit", "QOSMaxJobsPerUserLimit"),
        (MaxWall, "", 19, "AssocMaxWallDurationPerJobLimit", "QOSMaxWallDurationPerJobLimit"),
        (MaxTres, "node", 1, "AssocMaxNodePerJobLimit", "QOSMaxNodePerJobLimit"),
        (MaxTresMins, "cpu", 39, "AssocMaxCpuMinutesPerJobLimit", "QOSMaxCpuMinutesPerJobLimit"),
        (MaxTresPerUser, "gres/gpu", 2, "", "QOSMaxGRESPerUser"),
        (MaxJobsPerAccount, "", 1, "", "MaxJobsPerAccount"),
        (MaxTresPerAccount, "cpu", 2, "", "MaxCpuPerAccount"),
    ];
    for (kind, tres, value, by_association, by_qos) in cases {
        for (place, reason) in
            [(0, by_association), (2, by_qos)].into_iter().filter(|it| !it.1.is_empty())
        {
            for (value, expected) in [(value, reason), (value + 1, "g[1-2]")] {
                let set = [limit(kind, tres, value)];
                let mut all = [&[][..]; 4];
                all[place] = &set;
                let mut world = limited(all, &[]);
                let jobs = ["gpu=1 t=10", "N=2 gpu=1 t=20"].map(|words| world.submit(words));
                world.backfill();
                assert_eq!(world.statuses(jobs), ["g1", expected], "{kind:?} {tres}={value}");
            }
        }
    }
}

#[test]
fn the_first_to_set_a_limit_decides() {
    let most = |count| [limit(MaxJobs, "", count)];
    let running = |limits: [&[Limit]; 4], flags: &[Flag]| {
        let mut world = limited(limits, flags);
        let array = world.submit("p=part a=1-9");
        world.backfill();
        world.tasks(array, JobState::Running)
    };
    assert_eq!(running([&most(2), &[], &[], &[]], &[]), "1-2");
    assert_eq!(running([&most(2), &most(3), &[], &[]], &[]), "1-3");
    assert_eq!(running([&most(2), &most(3), &most(4), &[]], &[]), "1-4");
    assert_eq!(running([&most(2), &most(3), &most(4), &most(5)], &[]), "1-5");
    assert_eq!(running([&most(2), &most(3), &most(4), &most(5)], &[Flag::OverPartQos]), "1-4");
    let group = |count| [limit(GrpJobs, "", count)];
    assert_eq!(running([&group(2), &group(3), &[], &[]], &[]), "1-2");
}

#[test]
fn a_limit_counts_what_a_job_is_given_and_holds_up_nobody_else() {
    let mut world = limited([&[], &[limit(GrpTres, "cpu", 3)], &[], &[]], &[]);
    let jobs = [(OWNER, "exclusive"), (OWNER, "N=2-4"), (7, "w=n1")]
        .map(|(uid, it)| world.submit_as(uid, it));
    assert_eq!(world.statuses(jobs), ["AssocGrpCpuLimit", "n[1-2],g1", "n1"]);
}

#[test]
fn submissions_are_refused_past_their_count_or_with_deny_on_limit() {
    let mut world = limited(
        [
            &[limit(GrpSubmitJobs, "", 5)],
            &[],
            &[limit(MaxWall, "", 30), limit(MinTres, "cpu", 2)],
            &[],
        ],
        &[Flag::DenyOnLimit],
    );
    for words in ["c=2 a=1-6", "c=2 t=31", "c=1"] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::OverLimit), "{words}");
    }
    let array = world.submit("c=2 a=1-5");
    assert_eq!(world.view(array).spec.unwrap().time_limit_minutes, Some(30));
    assert_eq!(world.ask(7, submit("c=2")), Err(Code::OverLimit));
    world.finish(array, exited(0));
    world.submit_as(7, "c=2");
}

#[test]
fn minutes_that_were_not_used_are_given_back() {
    let mut world = limited([&[limit(GrpTresMins, "cpu", 100)], &[], &[], &[]], &[]);
    let jobs = ["t=60", "t=60", "t=60"].map(|words| world.submit(words));
    for job in &jobs[..2] {
        world.wait(4 * 60);
        world.finish(*job, Outcome { end_ms: world.state.now().0, ..exited(0) });
    }
    assert_eq!(world.statuses(jobs), ["Completed", "Completed", "n1"]);
    let rest = ["t=33", "t=32"].map(|words| world.submit(words));
    assert_eq!(world.statuses(rest), ["AssocGrpCPUMinutesLimit", "n1"]);
}

#[test]
fn a_range_of_nodes_is_cut_to_the_most_that_a_limit_allows() {
    for most in 1..=4 {
        let mut world = limited([&[], &[], &[limit(MaxTres, "node", most)], &[]], &[]);
        let job = world.submit("N=1-4");
        assert_eq!(world.view(job).allocation.unwrap().shares.len() as u64, most);
    }
}

#[test]
fn a_node_counts_once_however_many_jobs_share_it() {
    let cases = [(1, GrpTres, "AssocGrpNodeLimit"), (2, MaxTresPerUser, "QOSMaxNodePerUserLimit")];
    for (place, kind, reason) in cases {
        let set = [limit(kind, "node", 2)];
        let mut all = [&[][..]; 4];
        all[place] = &set;
        let mut world = limited(all, &[]);
        let jobs = ["w=g2", "N=2 c=2", "c=2", "", ""].map(|words| world.submit(words));
        assert_eq!(world.statuses(jobs), ["g2", "n1,g2", "n1", "g2", reason]);
        world.finish(jobs[0], exited(0));
        assert_eq!(world.status(jobs[4]), "g2");
    }
}

#[test]
fn without_safe_a_budget_is_judged_by_what_is_used_and_ends_its_jobs() {
    let budgets = [
        (0, limit(GrpWall, "", 10), "AssocGrpWallLimit"),
        (2, limit(GrpWall, "", 10), "QOSGrpWallLimit"),
        (0, limit(GrpTresMins, "cpu", 20), "AssocGrpCPUMinutesLimit"),
    ];
    for (place, budget, reason) in budgets {
        let set = [budget];
        let mut all = [&[][..]; 4];
        all[place] = &set;
        let mut world = enforcing(&format!("{ENFORCED}PriorityDecayHalfLife=0\n"), all, &[]);
        let jobs = ["c=2 t=60"; 2].map(|words| world.submit(words));
        world.wait(299);
        assert_eq!(world.statuses(jobs), ["n1", "n1"]);
        assert_eq!(decide::review()[0](&world.state), []);
        world.wait(1);
        let late = world.submit("t=1");
        assert_eq!(world.status(late), reason);
        assert!(world.why(late).contains("have been used."));
        world.happen(decide::review()[0](&world.state));
        assert_eq!(decide::review()[0](&world.state), []);
        jobs.into_iter().for_each(|job| world.finish(job, exited(0)));
        assert_eq!(world.statuses(jobs), ["Timeout", "Timeout"]);
    }
}

#[test]
fn a_budget_of_time_is_the_default_where_there_is_no_other() {
    let mut world = limited([&[limit(GrpWall, "", 30)], &[], &[], &[]], &[]);
    let job = world.submit("p=endless");
    assert_eq!(world.status(job), "n1");
    assert_eq!(world.view(job).spec.unwrap().time_limit_minutes, Some(30));
}

#[test]
fn billing_is_exact_and_on_what_is_blocked() {
    let site = "NodeName=big CPUs=16 RealMemory=64000 Gres=gpu:2\nLicenses=solver:1
        PartitionName=gpu Nodes=big TRESBillingWeights=\"CPU=0.278,Mem=0.0522G,GRES/gpu=2.5,License/solver=7\"
        PartitionName=cheap Nodes=big TRESBillingWeights=CPU=0.0695,Mem=0.01305G,GRES/gpu=0.625\n";
    let bills = [
        ("MAX_TRES", "p=gpu c=10 mem=51200 gpu=1", 2_780_000),
        ("MAX_TRES", "p=cheap c=10 mem=51200 gpu=1", 695_000),
        ("MAX_TRES", "p=gpu exclusive gpu=1", 5_000_000),
        ("MAX_TRES", "p=gpu mem=61440 L=1", 10_132_000),
        ("", "p=gpu c=10 mem=51200 gpu=1", 7_890_000),
        ("", "c=3", 3_000_000),
    ];
    for (flags, words, millionths) in bills {
        let mut world = World::with(&format!("{site}PriorityFlags={flags}"));
        let job = world.submit(words);
        assert_eq!(
            world.view(job).allocation.unwrap().charge.unwrap().billing_millionths,
            millionths,
            "{words}"
        );
    }
}
