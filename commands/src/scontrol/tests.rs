//! Tests of the records of made-up jobs and nodes, and of the commands that words produce.

use muster_proto::v1::controller_status::Role;
use muster_proto::v1::outcome::Kind;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{ControllerStatus, JobState, Setting};
use proptest::prelude::*;

use super::*;
use crate::views::builders::{
    ANY_VALUE, JobBuilder, SUBMITTED, answer, complaint, counted, job, outage, reservation, seeded,
    text,
};

fn shown(job: JobBuilder, switches: &ScontrolSettings) -> String {
    text(|page| show::render_jobs(&answer([job]), false, switches, page))
}

#[test]
fn a_pending_job() {
    let expected = "JobId=7 JobName=waits
   UserId=user(1000) GroupId=users(100) MCS_label=N/A
   Priority=10000 Nice=0 Account=root QOS=normal
   JobState=PENDING Reason=Resources Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:00 TimeLimit=01:00:00 TimeMin=N/A
   SubmitTime=2026-12-25T13:00:00 EligibleTime=2026-12-25T13:00:00
   AccrueTime=2026-12-25T13:00:00
   StartTime=Unknown EndTime=Unknown Deadline=N/A
   SuspendTime=None SecsPreSuspend=0 LastSchedEval=2026-12-25T13:01:40 Scheduler=Main
   Partition=general AllocNode:Sid=login:0
   ReqNodeList=(null) ExcNodeList=(null)
   NodeList=
   NumNodes=1-1 NumCPUs=1 NumTasks=1 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   ReqTRES=cpu=1,mem=100M,node=1,billing=1
   AllocTRES=(null)
   Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*
   MinCPUsNode=1 MinMemoryCPU=100M MinTmpDiskNode=0
   Features=(null) DelayBoot=00:00:00
   OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null)
   Command=(null)
   WorkDir=/home/user
   StdErr=/home/user/slurm-7.out
   StdIn=/dev/null
   StdOut=/home/user/slurm-7.out\n   \n\n";
    let waiting = || job(7, "waits").with(|job| job.accrue_ms = Some(SUBMITTED));
    assert_eq!(shown(waiting(), &ScontrolSettings::default()), expected);
    let one_line =
        shown(waiting(), &ScontrolSettings { one_line: true, ..ScontrolSettings::default() });
    assert_eq!(one_line, expected.replace("\n   ", " ").replace("\n\n", "\n"));
}

#[test]
fn a_job_that_could_not_start_says_why() {
    let failed = job(7, "x").on(&["n1"]).ended(JobState::Failed, 0, 0).with(|job| {
        let outcome = job.outcome.as_mut().unwrap();
        outcome.set_kind(Kind::JobFault);
        outcome.detail = "cannot open the output\nJobState=COMPLETED".into();
    });
    let failed = failed.asking(|spec| spec.stdout = b"\xff.%j.%N"[..].into());
    let record = shown(failed, &ScontrolSettings::default());
    assert!(record.contains("\n   SystemComment=cannot open the output\\nJobState=COMPLETED\n"));
    assert!(record.contains("\n   StdErr=/home/user/\\xff.7.n1\n"));
}

#[test]
fn a_suspended_task_with_all_that_it_can_ask_for() {
    let task = job(9, "x").tasks(7, "2").on(&["n1"]).asking(|spec| {
        spec.reservation = "course".into();
        spec.licenses = vec![counted("matlab", 2)];
        let asked = spec.resources.as_mut().unwrap();
        asked.constraint = "a|b".into();
        asked.tmp_disk_mib = 2048;
        asked.counted = vec![counted("fpga", 1)];
    });
    let task = task.with(|job| {
        job.throttle = 3;
        job.backfilled = true;
        job.suspend_ms = Some(SUBMITTED + 40_000);
        job.suspended_ms = 60_000;
        job.set_state(JobState::Suspended);
    });
    let record = shown(task, &ScontrolSettings::default());
    for part in [
        "JobId=9 ArrayJobId=7 ArrayTaskId=2 ArrayTaskThrottle=3 JobName=x\n",
        " RunTime=00:00:30 ",
        " EndTime=2026-12-25T14:01:10 ",
        " SuspendTime=2026-12-25T13:00:40 SecsPreSuspend=30 ",
        " Scheduler=Backfill\n",
        ",license/matlab=2\n",
        " MinTmpDiskNode=2G\n   Features=a|b DelayBoot=00:00:00\n   Reservation=course\n",
        " Licenses=matlab:2 ",
        " StdOut=/home/user/slurm-7_2.out\n",
        " TresPerNode=gres/fpga:1\n",
    ] {
        assert!(record.contains(part), "{part} in {record}");
    }
}

#[test]
fn reservations_and_licences() {
    let mut cluster = answer([]);
    cluster.reservations = vec![reservation("course")];
    cluster.config.as_mut().unwrap().licenses = vec![counted("matlab", 10)];
    cluster.licenses_used = vec![counted("matlab", 3)];
    let expected = "\
ReservationName=course StartTime=2026-12-25T13:00:00 EndTime=2026-12-25T14:00:00 Duration=01:00:00
   Nodes=n[1-2] NodeCnt=2 CoreCnt=32 Features=(null) PartitionName=(null) Flags=SPEC_NODES
   TRES=cpu=32
   Users=root Groups=(null) Accounts=(null) Licenses=(null) State=ACTIVE BurstBuffer=(null)
   MaxStartDelay=(null)\n\n";
    let switches = ScontrolSettings::default();
    assert_eq!(text(|page| reservation::reservations(&cluster, None, &switches, page)), expected);
    assert_eq!(
        text(|page| license::licenses(&cluster, None, &switches, page)),
        "LicenseName=matlab\n    Total=10 Used=3 Free=7 Reserved=0 Remote=no\n"
    );
}

#[test]
fn details_list_each_share() {
    let running = job(7, "x").on(&["n1", "n2", "n3"]);
    let running = running.with(|job| job.allocation.as_mut().unwrap().shares[2].gpus = vec![0, 1]);
    let expected = "
   JOB_GRES=gpu:2080ti:2
     Nodes=n[1-2] CPU_IDs=0-1 Mem=1024 GRES=
     Nodes=n3 CPU_IDs=0-1 Mem=1024 GRES=gpu:2080ti:2(IDX:0-1)
";
    assert!(
        shown(running, &ScontrolSettings { details: true, ..ScontrolSettings::default() })
            .contains(expected)
    );
}

#[test]
fn nodes_are_shown_or_not_found() {
    let mut cluster = answer([]);
    cluster.nodes[2].allocated_cpus = 2;
    cluster.nodes[2].outage = outage(false, "bad disk");
    let names = ["n3", "n9"].map(String::from);
    let records = text(|page| {
        let found = show::render_nodes(&cluster, Some(&names), &ScontrolSettings::default(), page);
        found.map(|found| assert!(!found))
    });
    for part in [
        "   State=MIXED+DRAIN ",
        "   Partitions=general,gpu\n",
        "   CfgTRES=cpu=16,mem=62.50G,billing=16,gres/gpu=2\n   AllocTRES=cpu=2\n",
        "   Reason=bad disk [root@2026-12-25T13:00:00]\n\nNode n9 not found\n",
    ] {
        assert!(records.contains(part), "{part} in {records}");
    }
}

#[test]
fn every_word_of_a_partition_has_a_value() {
    let switches = ScontrolSettings { one_line: true, ..ScontrolSettings::default() };
    let line = text(|page| show::render_partitions(&answer([]), Some("gpu"), &switches, page));
    assert!(line.split(' ').all(|word| word.split_once('=').is_some_and(|(_, v)| !v.is_empty())));
    assert!(line.contains(" MaxTime=UNLIMITED "));
    assert!(line.ends_with(" TRES=cpu=32,mem=125G,node=2,billing=32,gres/gpu=4\n"));
}

#[test]
fn the_leader_is_the_primary() {
    let status = |name: &str, role: Role| ControllerStatus {
        name: name.into(),
        role: role.into(),
        ..Default::default()
    };
    let all =
        [status("a", Role::Unreachable), status("b", Role::Follower), status("c", Role::Leader)];
    assert_eq!(
        text(|page| cluster::ping(&all, page)),
        "Slurmctld(primary) at c is UP\nSlurmctld(backup1) at a is DOWN\nSlurmctld(backup2) at b is UP\n"
    );
    assert!(cluster::has_quorum(&all));
    assert!(!cluster::has_quorum(&all[..2]));
}

#[test]
fn a_hold_never_falls_on_every_job() {
    assert_eq!(job_control::job_filter("JobId=7,1[0-1]").unwrap().ids, [7, 10, 11]);
    assert_eq!(job_control::job_filter("jobname=a,b").unwrap().names, ["a,b"]);
    for word in ["", ",", "job=", "name", "7_", "7.0", "7+", "user=me"] {
        assert_eq!(job_control::job_filter(word), None, "{word}");
    }
}

#[test]
fn refused_tasks_share_a_line() {
    use muster_proto::v1::{JobRefusal, TaskRange};
    use muster_slurm::refusal::Code::{AlreadyEnded, NotPending};
    let refusals = [(3, NotPending), (2, AlreadyEnded), (1, NotPending)].map(|(index, code)| {
        let tasks = vec![TaskRange { first: index, last: index, step: 1 }];
        JobRefusal { job: 7, code: code.into(), tasks, ..JobRefusal::default() }
    });
    let line = |refusal: JobRefusal| {
        job_control::refusal_line(&refusal, job_control::finished(refusal.code())).text(NAME, false)
    };
    assert_eq!(
        String::from_iter(job_control::by_array(refusals.into()).into_iter().map(line)),
        "7_2: Job has already finished\n7_1,3: Job is no longer pending execution\n"
    );
}

#[test]
fn node_updates_are_checked_before_they_are_sent() {
    let actions = update::nodes(&words::split("reason='bad disk' node=n[1-2] state=dra w=2"));
    let Ok([Action::Amend(amend), Action::UpdateNodes(drain)]) = actions.as_deref() else {
        panic!("{actions:?}")
    };
    assert_eq!(amend.settings, [Setting { key: "Weight".into(), value: "2".into() }]);
    let update = |line| update::update(&mut ScontrolShell::default(), &words::split(line));
    assert_eq!(
        (&*drain.nodes, drain.change(), &*drain.reason),
        ("n[1-2]", Change::Drain, "bad disk")
    );
    for (line, start) in [
        ("NodeName=n1 State=DOWN", "You must specify a reason"),
        ("NodeName=n1 State=FAIL", "You must specify a reason"),
        ("NodeName=n1 State=BROKEN", "Invalid input: State=BROKEN"),
        ("NodeName=n1 CpuBind=x", "Update of this parameter is not supported: CpuBind=x"),
        ("NodeName=n1", "No changes specified"),
        ("State=RESUME", "No valid entity"),
        ("StepId=7.0 TimeLimit=5", "name: error: update StepId is not supported yet"),
    ] {
        assert!(complaint(update(line)).starts_with(start), "{line}");
    }
}

#[test]
fn what_is_not_supported_is_told_from_what_is_unknown() {
    let run = |line| complaint(verbs::run(&mut ScontrolShell::default(), &words::split(line)));
    assert_eq!(run("takeover"), "name: error: takeover is not supported yet\n");
    assert_eq!(run("SHO fed"), "name: error: show federation is not supported yet\n");
    assert_eq!(run("sh job"), "invalid keyword: sh\n");
    assert_eq!(run("show host n1"), "invalid entity:host for keyword:show \n");
    assert_eq!(run("show job=x"), "scontrol_print_job error: Invalid job id specified\n");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn quoted_words_split_back(words in prop::collection::vec("[a=é' \t]{1,6}", 0..5)) {
        let line: String = words.iter().map(|word| format!("\"{word}\" ")).collect();
        prop_assert_eq!(words::split(&line), words);
    }

    #[test]
    fn any_word_is_refused_or_names_jobs(key in "(job=|name=|jé=)?", value in ANY_VALUE) {
        if let Some(filter) = job_control::job_filter(&(key + &value)) {
            prop_assert!(!filter.ids.is_empty() || !filter.tasks.is_empty() || !filter.names.is_empty());
        }
    }

    #[test]
    fn any_update_is_refused_or_complete(line in "(nod=n1 )?( ?(s=|r=|nod=|é=)(dra|down|res|[n1é='\"]{0,3})){0,4}") {
        if let Ok([Action::UpdateNodes(update)]) = update::nodes(&words::split(&line)).as_deref() {
            let needs_no_reason = matches!(update.change(), Change::Resume | Change::Undrain);
            prop_assert!(update.change() != Change::Unspecified || !update.reason.is_empty());
            prop_assert!(needs_no_reason || !update.reason.is_empty());
        }
    }
}
