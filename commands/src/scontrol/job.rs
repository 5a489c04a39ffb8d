//! A job's record.

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{Share, memory};
use muster_slurm::syntax::mail;

use super::record::{Record, pairs};
use crate::table::{BLANK, NA, NULL, Value};
use crate::views::job::Job;
use crate::views::node::{Node, indexed_gpus};
use crate::views::{ranges, states};

/// With the cluster's nodes, it has the details of `-d`.
pub fn record<'a>(job: &Job<'a>, details: Option<&[Node<'a>]>) -> Record<'a> {
    let mut record = Record::default();
    identity(&mut record, job);
    if details.is_some() {
        pairs!(record, "DerivedExitCode" => job.derived_exit_code());
    }
    times(&mut record, job);
    placement(&mut record, job);
    if let Some(nodes) = details {
        shares(&mut record, job, nodes);
    }
    requests(&mut record, job);
    files(&mut record, job);
    extras(&mut record, job);
    record.line(Vec::new());
    record
}

fn identity<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    let Job { view, spec, owner, .. } = *job;
    let array = [
        ("ArrayJobId", job.array().map(Value::from)),
        ("ArrayTaskId", job.indexes().map(Value::from)),
        ("ArrayTaskThrottle", (view.throttle > 0).then(|| view.throttle.into())),
    ];
    let mut first = vec![("JobId", view.id.into())];
    first.extend(array.into_iter().filter_map(|(key, value)| Some((key, value?))));
    first.push(("JobName", (&spec.name).into()));
    record.line(first);
    pairs!(record,
        "UserId" => format!("{}({})", owner.name, owner.uid),
        "GroupId" => format!("{}({})", owner.group, owner.gid),
        "MCS_label" => NA);
    pairs!(record,
        "Priority" => view.priority, "Nice" => spec.nice,
        "Account" => Value::from(&spec.account).or(NULL), "QOS" => Value::from(&spec.qos).or(NULL));
    pairs!(record,
        "JobState" => states::of(job.state()).long, "Reason" => job.reason().replace(' ', "_"),
        "Dependency" => Value::from(&view.dependency).or(NULL));
    pairs!(record,
        "Requeue" => spec.requeue(), "Restarts" => view.attempt, "BatchFlag" => job.is_batch(), "Reboot" => 0,
        "ExitCode" => job.exit_code().unwrap_or_default());
}

fn times<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    let time = |time_ms| Value::time_or(time_ms, "Unknown");
    pairs!(record,
        "RunTime" => Value::Padded(job.elapsed_s()),
        "TimeLimit" => job.limit_s().map_or("UNLIMITED".into(), Value::Padded),
        "TimeMin" => NA);
    pairs!(record,
        "SubmitTime" => Value::time(job.view.submit_ms),
        "EligibleTime" => time(job.view.eligible_ms));
    pairs!(record, "AccrueTime" => time(job.accrue_ms()));
    pairs!(record,
        "StartTime" => time(job.expected_start_ms()), "EndTime" => time(job.expected_end_ms()),
        "Deadline" => Value::time_or(job.spec.deadline_ms, "N/A"));
    if let Some(by) = job.preempted_by() {
        pairs!(record, "PreemptTime" => time(job.view.preempt_ms), "PreemptedBy" => by);
    }
    pairs!(record,
        "SuspendTime" => Value::time_or(job.view.suspend_ms, "None"),
        "SecsPreSuspend" => job.before_suspension_s(),
        "LastSchedEval" => Value::time(job.start_ms().unwrap_or(job.now_ms)),
        "Scheduler" => job.scheduler());
}

fn placement<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    let (resources, tres) = (job.resources, job.tres());
    let nodes = match resources.max_nodes.filter(|_| job.is_pending()) {
        Some(most) => format!("{}-{most}", tres.nodes).into(),
        None => Value::from(tres.nodes),
    };
    pairs!(record,
        "Partition" => job.partition(), "AllocNode:Sid" => format!("{}:0", job.spec.submit_host));
    pairs!(record,
        "ReqNodeList" => job.required_nodes().or(NULL),
        "ExcNodeList" => job.excluded_nodes().or(NULL));
    match job.planned_nodes() {
        planned if planned == BLANK => pairs!(record, "NodeList" => job.nodes()),
        planned => pairs!(record, "NodeList" => job.nodes(), "SchedNodeList" => planned),
    }
    record.optional("BatchHost", job.batch_host());
    pairs!(record,
        "NumNodes" => nodes, "NumCPUs" => tres.cpus, "NumTasks" => job.tasks(),
        "CPUs/Task" => job.cpus_per_task(), "ReqB:S:C:T" => "0:0:*:*");
    pairs!(record, "TRES" => tres.list(job.units));
    pairs!(record,
        "Socks/Node" => "*",
        "NtasksPerN:B:S:C" => format!("{}:0:*:*", resources.tasks_per_node.unwrap_or(0)),
        "CoreSpec" => "*");
}

/// Neighbours with the same part of their node share a line.
fn shares<'a>(record: &mut Record<'a>, job: &Job<'a>, nodes: &[Node<'a>]) {
    if job.shares().is_empty() {
        return;
    }
    let gpus = |share: &'a Share| {
        let node =
            nodes.iter().find(|node| !share.gpus.is_empty() && node.config.name == share.node);
        let groups = node.into_iter().flat_map(|node| node.gpu_groups(&share.gpus));
        groups.filter(|(_, indexes)| !indexes.is_empty()).collect::<Vec<_>>()
    };
    let mut totals = std::collections::BTreeMap::<_, usize>::new();
    for (name, indexes) in job.shares().iter().flat_map(gpus) {
        *totals.entry(name).or_default() += indexes.len();
    }
    let totals: Vec<_> = totals.iter().map(|(name, count)| format!("{name}:{count}")).collect();
    pairs!(record, "JOB_GRES" => Value::from(totals.join(",")).or(NULL));
    let alike =
        |a: &Share, b: &Share| (&a.cpus, a.memory_mib, &a.gpus) == (&b.cpus, b.memory_mib, &b.gpus);
    for run in job.shares().chunk_by(alike) {
        let held: Vec<_> =
            gpus(&run[0]).iter().map(|(name, own)| indexed_gpus(name, own)).collect();
        pairs!(record,
            "  Nodes" => Value::hosts(run.iter().map(|share| &share.node)),
            "CPU_IDs" => ranges(&run[0].cpus), "Mem" => run[0].memory_mib, "GRES" => held.join(","));
    }
}

fn requests<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    let per_cpu = job.memory_per(memory::Per::Cpu).is_some();
    pairs!(record,
        "MinCPUsNode" => job.min_cpus_per_node(),
        if per_cpu { "MinMemoryCPU" } else { "MinMemoryNode" } => job.min_memory(),
        "MinTmpDiskNode" => job.tmp_disk());
    pairs!(record,
        "Features" => Value::from(&job.resources.constraint).or(NULL),
        "DelayBoot" => Value::Padded(0));
    record.optional("Reservation", &job.spec.reservation);
    pairs!(record,
        "OverSubscribe" => job.over_subscribe(), "Contiguous" => 0,
        "Licenses" => job.licenses().or(NULL), "Network" => NULL);
}

fn files<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    let spec = job.spec;
    let expanded = |pattern: &[u8]| job.path(&job.expand(pattern));
    let stdout = expanded(&spec.stdout).unwrap_or_else(|| job.stdout());
    pairs!(record, "Command" => Value::from(&spec.command).or(NULL));
    pairs!(record, "WorkDir" => &spec.work_dir);
    record.optional("SystemComment", job.system_comment());
    record.optional("Comment", &spec.comment);
    if !job.is_batch() {
        return;
    }
    pairs!(record, "StdErr" => expanded(&spec.stderr).unwrap_or_else(|| stdout.clone()));
    pairs!(record, "StdIn" => expanded(&spec.stdin).unwrap_or_else(|| job.stdin()));
    pairs!(record, "StdOut" => stdout);
}

fn extras<'a>(record: &mut Record<'a>, job: &Job<'a>) {
    pairs!(record, "Power" => "");
    record.optional("CpusPerTres", job.cpus_per_gpu());
    record.optional("MemPerTres", job.memory_per_gpu());
    record.optional("TresPerJob", job.gpus_per(Per::Job));
    record.optional("TresPerNode", job.gres_per_node());
    record.optional("TresPerTask", job.gpus_per(Per::Task));
    if !job.spec.mail_types.is_empty() {
        pairs!(record,
            "MailUser" => Value::from(&job.spec.mail_user).or(job.user()),
            "MailType" => mail::format(job.spec.mail_types()));
    }
    record.optional("WCKey", &job.spec.wckey);
}
