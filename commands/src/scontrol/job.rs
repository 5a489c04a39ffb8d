//! The record that `scontrol show job` prints, in Slurm's layout.
//!
//! A key that only repeats an option takes its value from [`muster_slurm::job_options`].

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{JobSpec, Share, memory};
use muster_slurm::job_options::{self, DisplayValue};

use super::record::{ScontrolRecord, pairs};
use crate::table::{BLANK, CellValue, NA, NULL};
use crate::views::job::DisplayedJob;
use crate::views::node::{DisplayedNode, indexed_gpus};
use crate::views::{ranges, states};

/// Gives the layout the values of the job options' keys, and notes which keys it has placed.
struct OptionKeys<'a> {
    spec: &'a JobSpec,
    placed: Vec<&'static str>,
}

impl<'a> OptionKeys<'a> {
    /// The value is blank if the job did not ask for the option, or if no option has the key yet.
    fn take(&mut self, key: &'static str) -> CellValue<'a> {
        self.placed.push(key);
        self.value(key)
    }

    /// Adds a line for each key that the layout has no place for, unless its value is blank.
    fn add_unplaced(&self, record: &mut ScontrolRecord<'a>) {
        for key in job_options::display_keys().filter(|key| !self.placed.contains(key)) {
            record.optional(key, self.value(key));
        }
    }

    fn value(&self, key: &str) -> CellValue<'a> {
        match job_options::display(self.spec, key) {
            DisplayValue::Blank => BLANK,
            DisplayValue::Text(text) => CellValue::Text(text),
            DisplayValue::Number(number) => CellValue::Number(number.into()),
            DisplayValue::Time(time_ms) => CellValue::time(time_ms),
        }
    }
}

/// `details` holds the cluster's nodes if `-d` was given.
pub fn record<'a>(
    job: &DisplayedJob<'a>,
    details: Option<&[DisplayedNode<'a>]>,
) -> ScontrolRecord<'a> {
    let mut record = ScontrolRecord::default();
    let options = &mut OptionKeys { spec: job.spec, placed: Vec::new() };
    identity(&mut record, job, options);
    if details.is_some() {
        pairs!(record, "DerivedExitCode" => job.derived_exit_code());
    }
    times(&mut record, job, options);
    placement(&mut record, job, options);
    if let Some(nodes) = details {
        shares(&mut record, job, nodes);
    }
    requests(&mut record, job, options);
    files(&mut record, job, options);
    extras(&mut record, job, options);
    options.add_unplaced(&mut record);
    record.line(Vec::new());
    record
}

fn identity<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    let DisplayedJob { view, owner, .. } = *job;
    let array = [
        ("ArrayJobId", job.array().map(CellValue::from)),
        ("ArrayTaskId", job.indexes().map(CellValue::from)),
        ("ArrayTaskThrottle", (view.throttle > 0).then(|| view.throttle.into())),
        ("HetJobId", job.spec.component.map(|it| it.first.into())),
        ("HetJobOffset", job.spec.component.map(|it| it.offset.into())),
    ];
    let mut first = vec![("JobId", view.id.into())];
    first.extend(array.into_iter().filter_map(|(key, value)| Some((key, value?))));
    first.push(("JobName", options.take("JobName")));
    record.line(first);
    record.optional("HetJobIdSet", job.component_ids());
    pairs!(record,
        "UserId" => format!("{}({})", owner.name, owner.uid),
        "GroupId" => format!("{}({})", owner.group, owner.gid),
        "MCS_label" => options.take("MCS_label").or(NA));
    pairs!(record,
        "Priority" => view.priority, "Nice" => options.take("Nice"),
        "Account" => options.take("Account").or(NULL),
        "QOS" => job.qos().or(NULL));
    pairs!(record,
        "JobState" => states::of(job.state()).long, "Reason" => job.reason().replace(' ', "_"),
        "Dependency" => CellValue::from(&view.dependency).or(NULL));
    pairs!(record,
        "Requeue" => options.take("Requeue"), "Restarts" => job.restarts(),
        "BatchFlag" => job.is_batch(), "Reboot" => options.take("Reboot").or(0.into()),
        "ExitCode" => job.exit_code().unwrap_or_default());
}

fn times<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    let time = |time_ms| CellValue::time_or(time_ms, "Unknown");
    pairs!(record,
        "RunTime" => CellValue::Padded(job.elapsed_s()),
        "TimeLimit" => job.limit_s().map_or("UNLIMITED".into(), CellValue::Padded),
        "TimeMin" => options.take("TimeMin").or(NA));
    pairs!(record,
        "SubmitTime" => CellValue::time(job.view.submit_ms),
        "EligibleTime" => time(job.view.eligible_ms));
    pairs!(record, "AccrueTime" => time(job.view.accrue_ms));
    if let Some(resize_ms) = job.resize_ms() {
        pairs!(record, "ResizeTime" => CellValue::time(resize_ms));
    }
    pairs!(record,
        "StartTime" => time(job.expected_start_ms()), "EndTime" => time(job.expected_end_ms()),
        "Deadline" => options.take("Deadline").or(NA));
    if !job.view.cron_schedule.is_empty() {
        pairs!(record, "CronJob" => "Yes", "CrontabSpec" => format!("\"{}\"", job.view.cron_schedule));
    }
    if let Some(by) = job.preempted_by() {
        pairs!(record, "PreemptTime" => time(job.view.preempt_ms), "PreemptedBy" => by);
    }
    pairs!(record,
        "SuspendTime" => CellValue::time_or(job.view.suspend_ms, "None"),
        "SecsPreSuspend" => job.before_suspension_s(),
        "LastSchedEval" => CellValue::time(job.start_ms().unwrap_or(job.now_ms)),
        "Scheduler" => job.scheduler());
}

fn placement<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    let tres = job.tres();
    let nodes = match job.most_nodes().filter(|_| job.is_pending()) {
        Some(_) if !job.resources.node_counts.is_empty() => {
            ranges(&job.resources.node_counts).into()
        }
        Some(most) => format!("{}-{most}", job.node_count()).into(),
        None => CellValue::from(job.node_count()),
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
    if let Some(kept) = job.view.expedited.as_ref().filter(|it| !it.kept_nodes.is_empty()) {
        let until = CellValue::time(kept.kept_until_ms);
        pairs!(record, "KeptNodeList" => &kept.kept_nodes, "KeptUntil" => until);
    }
    record.optional("BatchHost", job.batch_host());
    let any = |count: Option<u32>| count.map_or("*".into(), |count| count.to_string());
    let [sockets, cores, threads] = job.geometry().map(any);
    pairs!(record,
        "NumNodes" => nodes, "NumCPUs" => tres.cpus, "NumTasks" => job.tasks(),
        "CPUs/Task" => job.cpus_per_task(), "ReqB:S:C:T" => format!("0:0:{cores}:{threads}"));
    pairs!(record, "ReqTRES" => job.requested().list(job.units));
    pairs!(record, "AllocTRES" => CellValue::from(job.allocated().list(job.units)).or(NULL));
    let per_node = options.take("NtasksPerNode").or(0.into()).plain();
    let [per_socket, per_core] =
        [job.resources.tasks_per_socket, job.resources.tasks_per_core].map(any);
    pairs!(record,
        "Socks/Node" => sockets,
        "NtasksPerN:B:S:C" => format!("{per_node}:0:{per_socket}:{per_core}"),
        "CoreSpec" => any(job.resources.system_cores));
}

/// What the job holds on each node. Consecutive nodes with the same CPUs, memory and GPUs share a line.
fn shares<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    nodes: &[DisplayedNode<'a>],
) {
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
    pairs!(record, "JOB_GRES" => CellValue::from(totals.join(",")).or(NULL));
    let alike =
        |a: &Share, b: &Share| (&a.cpus, a.memory_mib, &a.gpus) == (&b.cpus, b.memory_mib, &b.gpus);
    for run in job.shares().chunk_by(alike) {
        let held: Vec<_> =
            gpus(&run[0]).iter().map(|(name, own)| indexed_gpus(name, own)).collect();
        pairs!(record,
            "  Nodes" => CellValue::hosts(run.iter().map(|share| &share.node)),
            "CPU_IDs" => ranges(&run[0].cpus), "Mem" => run[0].memory_mib, "GRES" => held.join(","));
    }
}

fn requests<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    let per_cpu = job.memory_per(memory::Per::Cpu).is_some();
    pairs!(record,
        "MinCPUsNode" => job.min_cpus_per_node(),
        if per_cpu { "MinMemoryCPU" } else { "MinMemoryNode" } => job.min_memory(),
        "MinTmpDiskNode" => job.tmp_disk());
    pairs!(record,
        "Features" => options.take("Features").or(NULL),
        "DelayBoot" => options.take("DelayBoot").or(CellValue::Padded(0)));
    record.optional("Prefer", options.take("Prefer"));
    record.optional("Reservation", options.take("Reservation"));
    pairs!(record,
        "OverSubscribe" => job.over_subscribe(),
        "Contiguous" => options.take("Contiguous").or(0.into()),
        "Licenses" => job.licenses().or(NULL), "Network" => options.take("Network").or(NULL));
}

fn files<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    pairs!(record, "Command" => options.take("Command").or(NULL));
    pairs!(record, "WorkDir" => options.take("WorkDir"));
    record.optional("AdminComment", options.take("AdminComment"));
    record.optional("SystemComment", job.system_comment());
    record.optional("Comment", options.take("Comment"));
    record.optional("Extra", options.take("Extra"));
    let [stdin, stdout, stderr] = job.expanded_files();
    record.optional("StdErr", stderr);
    record.optional("StdIn", stdin);
    record.optional("StdOut", stdout);
}

fn extras<'a>(
    record: &mut ScontrolRecord<'a>,
    job: &DisplayedJob<'a>,
    options: &mut OptionKeys<'a>,
) {
    record.optional("CpusPerTres", job.cpus_per_gpu());
    record.optional("MemPerTres", job.memory_per_gpu());
    record.optional("TresBind", job.tres_bind());
    record.optional("TresPerJob", job.gpus_per(Per::Job));
    record.optional("TresPerNode", job.gres_per_node());
    record.optional("TresPerSocket", job.gpus_per(Per::Socket));
    record.optional("TresPerTask", job.tres_per_task());
    if job.view.imported {
        pairs!(record, "Imported" => "Yes");
    }
    let mail_user = options.take("MailUser").or(job.user());
    let mail_types = options.take("MailType");
    if mail_types != BLANK {
        pairs!(record, "MailUser" => mail_user, "MailType" => mail_types);
    }
}
