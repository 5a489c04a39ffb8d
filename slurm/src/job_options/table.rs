//! The rows of all job options. `row.rs` and `change.rs` describe each call.
//!
//! The order of the rows is the order of `--help`, and the order in which a command applies its
//! variables. `sbatch` and `srun` move a few rows to among their own options.

use std::sync::LazyLock;

use muster_proto::v1::job_change::Field;
use muster_proto::v1::{Counted, JobSpec, Resources, gpu_request, memory};
use prost::Message;
use serde_json::json;

use super::change::{any_time, variant, while_pending};
use super::parse::put;
use super::row::SubmitCommand::{Salloc, Sbatch, Srun};
use super::row::{CommandSideOption, OptionRow, flag, optional, value, without_option};
use super::{display, filter, layout_rows, parse, update};
use crate::limits::{
    HOSTLIST_BYTES, LIST_BYTES, NAME_BYTES, NODE_COUNTS, PATH_BYTES, REMARK_BYTES,
};
use crate::private_texts;
use crate::shape;
use crate::syntax::{duration, mail, signal};
use crate::units::Minutes;

pub(super) fn rows() -> impl Iterator<Item = OptionRow> {
    let sections = [
        identity,
        scheduling,
        cpus_and_memory,
        layout_rows::sockets_and_cores,
        gpus,
        layout_rows::tasks_and_gpus,
        placement,
        layout_rows::nodes_and_network,
        monitoring,
        super::container::rows,
        batch,
        ignored,
        unsupported,
        filled_in,
    ];
    sections.into_iter().flat_map(|section| section())
}

/// What the job is called, and where it is queued and charged.
fn identity() -> Vec<OptionRow> {
    vec![
        // `scontrol update` reads JobName itself, since that key may also select jobs.
        value("job-name", "NAME")
            .short('J')
            .help("Name the job")
            .sbatch("SBATCH_JOB_NAME")
            .srun_outside_job("SLURM_JOB_NAME")
            .hook("name", CommandSideOption::JobName)
            .limit("the job's name", NAME_BYTES, |spec| spec.name.len())
            .change(any_time(variant!(Name), |spec, new| spec.name = new).filter(
                "name",
                |spec| json!(spec.name),
                filter::nullable,
            ))
            .shows("JobName", |spec| display::text(&spec.name)),
        value("partition", "LIST")
            .short('p')
            .help("Run in the first of these partitions that has room")
            .sbatch("SBATCH_PARTITION")
            .salloc("SALLOC_PARTITION")
            .srun("SLURM_PARTITION")
            .sets("partitions", |spec, v| {
                put(&mut spec.partitions, Ok(parse::comma_list(&v.text())))
            })
            .change(
                while_pending(variant!(Partitions), |spec, new| {
                    spec.partitions = parse::comma_list(&new)
                })
                .readmits()
                .key("Partition", 2, update::text)
                .filter("partitions", |spec| json!(spec.partitions), filter::list),
            ),
        value("account", "NAME")
            .short('A')
            .help("Charge this account")
            .sbatch("SBATCH_ACCOUNT")
            .salloc("SALLOC_ACCOUNT")
            .srun("SLURM_ACCOUNT")
            .sets("account", |spec, v| put(&mut spec.account, parse::name(v)))
            .limit("the account", NAME_BYTES, |spec| spec.account.len())
            .change(
                while_pending(variant!(Account), |spec, new| spec.account = new)
                    .readmits()
                    .key("Account", 1, update::text)
                    .filter("account", |spec| json!(spec.account), filter::nullable),
            )
            .shows("Account", |spec| display::text(&spec.account)),
        value("qos", "NAME")
            .short('q')
            .help("Use this quality of service, or the best of several")
            .sbatch("SBATCH_QOS")
            .salloc("SALLOC_QOS")
            .srun("SLURM_QOS")
            .sets("qos qos_choices", |spec, v| put(&mut spec.qos, parse::name(v)))
            .limit("the QOS", NAME_BYTES, |spec| spec.qos.len())
            .change(
                while_pending(variant!(Qos), set_qos)
                    .readmits()
                    .key("QOS", 2, update::text)
                    .filter("qos", |spec| json!(spec.qos), filter::nullable),
            ),
        value("comment", "TEXT")
            .help("Keep a remark with the job")
            .sets("comment", |spec, v| put(&mut spec.comment, parse::name(v)))
            .limit("the comment", NAME_BYTES, |spec| spec.comment.len())
            .change(
                any_time(variant!(Comment), |spec, new| spec.comment = new)
                    .key("Comment", 3, update::text)
                    .filter("comment", |spec| json!(spec.comment), filter::nullable),
            )
            .shows("Comment", |spec| display::text(&spec.comment)),
        without_option("admin_comment")
            .limit("the administrator's comment", REMARK_BYTES, |spec| spec.admin_comment.len())
            .change(
                any_time(variant!(AdminComment), |spec, new| spec.admin_comment = new)
                    .needs_operator()
                    .key("AdminComment", 6, update::text)
                    .filter("admin_comment", |spec| json!(spec.admin_comment), filter::nullable),
            )
            .shows("AdminComment", |spec| display::text(&spec.admin_comment)),
        value("extra", "TEXT")
            .help("Keep a further remark with the job")
            .sets("extra", |spec, v| put(&mut spec.extra, parse::name(v)))
            .limit("the extra remark", NAME_BYTES, |spec| spec.extra.len())
            .change(
                any_time(variant!(Extra), |spec, new| spec.extra = new)
                    .key("Extra", 3, update::text)
                    .filter("extra", |spec| json!(spec.extra), filter::nullable),
            )
            .shows("Extra", |spec| display::text(&spec.extra)),
        value("wckey", "KEY")
            .help("Keep a workload key with the job")
            .sbatch("SBATCH_WCKEY")
            .salloc("SALLOC_WCKEY")
            .srun("SLURM_WCKEY")
            .sets("wckey", |spec, v| put(&mut spec.wckey, parse::name(v)))
            .limit("the wckey", NAME_BYTES, |spec| spec.wckey.len())
            .change(
                any_time(variant!(Wckey), |spec, new| spec.wckey = new)
                    .key("WCKey", 1, update::text)
                    .filter("wckey", |spec| json!(spec.wckey), filter::nullable),
            )
            .shows("WCKey", |spec| display::text(&spec.wckey)),
    ]
}

/// When the job may run, and under what conditions.
fn scheduling() -> Vec<OptionRow> {
    vec![
        // `scontrol update` reads TimeLimit and EndTime itself, since they may be relative.
        value("time", "LIMIT")
            .short('t')
            .help(TIME_HELP)
            .sbatch("SBATCH_TIMELIMIT")
            .salloc("SALLOC_TIMELIMIT")
            .srun("SLURM_TIMELIMIT")
            .sets("time_limit_minutes", |spec, v| {
                put(&mut spec.time_limit_minutes, parse::time_limit(v))
            })
            .change(
                any_time(variant!(TimeLimitMinutes), set_time_limit)
                    .readmits()
                    .replaces_default(|to, new| to.time_limit_minutes = new.time_limit_minutes)
                    .filter(
                        "time_limit_minutes",
                        |spec| json!(spec.time_limit_minutes),
                        filter::required,
                    ),
            )
            .change(
                any_time(variant!(AddMinutes), extend_time_limit)
                    .readmits()
                    .replaces_default(|to, new| to.time_limit_minutes = new.time_limit_minutes)
                    .filter_reads("add_minutes"),
            ),
        value("time-min", "LIMIT")
            .help("Start with a time limit as short as this, if that is sooner")
            .sets("least_minutes", |spec, v| put(&mut spec.least_minutes, parse::time_limit(v)))
            .change(
                while_pending(variant!(LeastMinutes), |spec, new| {
                    spec.least_minutes = positive(new)
                })
                .readmits()
                .key("TimeMin", 5, update::minutes)
                .filter(
                    "time_min_minutes",
                    |spec| json!(spec.least_minutes),
                    filter::nullable,
                ),
            )
            .shows("TimeMin", |spec| {
                let seconds = spec.least_minutes.map(|minutes| u64::from(minutes) * 60);
                display::formatted(seconds.map(duration::padded))
            }),
        value("begin", "TIME")
            .short('b')
            .help("Start no sooner than this, such as 16:00 or now+1hour")
            .sets("begin_ms", |spec, v| put(&mut spec.begin_ms, parse::future_time(v)))
            .change(
                while_pending(variant!(BeginMs), |spec, new| spec.begin_ms = positive(new))
                    .key("EligibleTime", 2, update::time)
                    .key("StartTime", 3, update::time)
                    .filter("begin_ms", |spec| json!(spec.begin_ms), filter::nullable),
            ),
        value("deadline", "TIME")
            .help("Give the job up once its time limit would take it past this")
            .sets("deadline_ms", |spec, v| put(&mut spec.deadline_ms, parse::future_time(v)))
            .change(
                while_pending(variant!(DeadlineMs), |spec, new| spec.deadline_ms = positive(new))
                    .readmits()
                    .needs_operator()
                    .key("Deadline", 3, update::time)
                    .filter("deadline_ms", |spec| json!(spec.deadline_ms), filter::nullable),
            )
            .shows("Deadline", |spec| display::time(spec.deadline_ms)),
        value("dependency", "LIST")
            .short('d')
            .help("Wait for other jobs, as in afterok:12:13,singleton")
            .srun("SLURM_DEPENDENCY")
            .sets("dependency", |spec, v| put(&mut spec.dependency, parse::long_list(v)))
            .limit("the dependency", LIST_BYTES, |spec| spec.dependency.len())
            .change(
                while_pending(variant!(Dependency), |spec, new| spec.dependency = new)
                    .key("Dependency", 1, update::text)
                    .filter("dependency", |spec| json!(spec.dependency), filter::nullable),
            ),
        value("signal", "[B:]SIGNAL[@SECONDS]")
            .help("Signal the steps, or with B: the script, so long before the limit")
            .sbatch("SBATCH_SIGNAL")
            .salloc("SALLOC_SIGNAL")
            .srun("SLURM_SIGNAL")
            .sets("warning", |spec, v| {
                put(&mut spec.warning, parse::with(v, signal::parse_warning))
            }),
        value("priority", "N|TOP")
            .help("Set the job's priority, as an administrator")
            .sets("priority hold", parse::priority)
            .change(
                any_time(variant!(Priority), |spec, new| spec.priority = Some(new))
                    .key("Priority", 3, update::number)
                    .filter("priority", |spec| json!(spec.priority), filter::required),
            ),
        value("reservation", "NAME")
            .help("Run in this reservation")
            .sbatch("SBATCH_RESERVATION")
            .salloc("SALLOC_RESERVATION")
            .srun("SLURM_RESERVATION")
            .sets("reservation is_drawn_in", |spec, v| put(&mut spec.reservation, parse::name(v)))
            .limit("the reservation's name", NAME_BYTES, |spec| spec.reservation.len())
            .change(
                while_pending(variant!(Reservation), set_reservation)
                    .readmits()
                    .key("ReservationName", 3, update::text)
                    .filter("reservation", |spec| json!(spec.reservation), filter::nullable),
            )
            .shows("Reservation", |spec| display::text(&spec.reservation)),
        value("licenses", "NAME[:N],...")
            .short('L')
            .help("Take these licences")
            .sets("licenses", |spec, v| put(&mut spec.licenses, parse::licenses(v)))
            .limit("the list of licences", PATH_BYTES, |spec| encoded_len(&spec.licenses))
            .change(
                while_pending(variant!(Licenses), |spec, new| spec.licenses = new.counted)
                    .readmits()
                    .key("Licenses", 1, update::licenses)
                    .filter(
                        "licenses",
                        |spec| filter::write_counted(&spec.licenses),
                        filter::licenses,
                    ),
            ),
        value("constraint", "FEATURES")
            .short('C')
            .help("Use nodes with these features, as in a&b, a|b, [a|b] or [a*2&b*4]")
            .sbatch("SBATCH_CONSTRAINT")
            .salloc("SALLOC_CONSTRAINT")
            .srun("SLURM_CONSTRAINT")
            .requests("constraint", |asked, v| put(&mut asked.constraint, parse::name(v)))
            .limit("the constraint", NAME_BYTES, |spec| asked(spec).constraint.len())
            .change(
                while_pending(variant!(Constraint), |spec, new| asked_mut(spec).constraint = new)
                    .readmits()
                    .key("Features", 1, update::text)
                    .filter("constraint", |spec| json!(asked(spec).constraint), filter::nullable),
            )
            .shows("Features", |spec| display::text(&asked(spec).constraint)),
        value("prefer", "FEATURES")
            .help("Use nodes with these features in place of --constraint, if they are free")
            .requests("preferred", |asked, v| put(&mut asked.preferred, parse::name(v)))
            .limit("the preferred features", NAME_BYTES, |spec| asked(spec).preferred.len())
            .change(
                while_pending(variant!(Preferred), |spec, new| asked_mut(spec).preferred = new)
                    .readmits()
                    .key("Prefer", 3, update::text)
                    .filter("prefer", |spec| json!(asked(spec).preferred), filter::nullable),
            )
            .shows("Prefer", |spec| display::text(&asked(spec).preferred)),
        value("tmp", "SIZE")
            .help("Use nodes with this much temporary disk")
            .requests("tmp_disk_mib", |asked, v| put(&mut asked.tmp_disk_mib, parse::mebibytes(v)))
            .change(
                while_pending(variant!(TmpDiskMib), |spec, new| asked_mut(spec).tmp_disk_mib = new)
                    .readmits()
                    .key("MinTmpDiskNode", 5, update::mebibytes)
                    .filter(
                        "tmp_disk_mib",
                        |spec| json!(asked(spec).tmp_disk_mib),
                        filter::nullable,
                    ),
            ),
        value("clusters", "NAME")
            .short('M')
            .help("This cluster's name, or all")
            .sbatch("SBATCH_CLUSTERS")
            .sbatch("SLURM_CLUSTERS")
            .salloc("SALLOC_CLUSTERS")
            .salloc("SLURM_CLUSTERS")
            .srun("SLURM_CLUSTERS")
            .hook("", CommandSideOption::Clusters),
        value("cluster", "NAME").short('M').hook("", CommandSideOption::Clusters),
        flag("hold")
            .short('H')
            .help("Keep the job pending until it is released")
            .sets("hold", |spec, _| put(&mut spec.hold, Ok(true)))
            .filter_reads("hold", |spec| json!(spec.hold)),
        optional("nice", "N")
            .help("Lower the job's priority by N, or by 100")
            .sets("nice", |spec, v| put(&mut spec.nice, parse::nice(v)))
            .change(
                while_pending(variant!(Nice), |spec, new| spec.nice = new)
                    .key("Nice", 2, update::nice)
                    .filter("nice", |spec| json!(spec.nice), filter::nullable),
            )
            .shows("Nice", |spec| display::number(Some(spec.nice))),
        value("chdir", "DIR")
            .short('D')
            .help("Run in this directory")
            .srun("SLURM_REMOTE_CWD")
            .srun("SLURM_WORKING_DIR")
            .hook("work_dir", CommandSideOption::WorkDir)
            .limit("the working directory", PATH_BYTES, |spec| spec.work_dir.len())
            .change(
                while_pending(variant!(WorkDir), |spec, new| spec.work_dir = new)
                    .key("WorkDir", 2, update::absolute_path)
                    .filter("work_dir", |spec| filter::write_path(&spec.work_dir), filter::path),
            )
            .shows("WorkDir", |spec| display::text(&spec.work_dir)),
    ]
}

/// How many nodes, tasks and CPUs the job gets, and how much memory.
fn cpus_and_memory() -> Vec<OptionRow> {
    vec![
        value("nodes", "MIN[-MAX]")
            .short('N')
            .help("Use this many nodes, or one of the counts in a list such as 1,2,4 or 2-8:2")
            .requests("min_nodes max_nodes node_counts", parse::nodes)
            .limit("the list of node counts", NODE_COUNTS, |spec| asked(spec).node_counts.len())
            .change(
                while_pending(variant!(Nodes), |spec, new| {
                    asked_mut(spec).node_counts.clear();
                    asked_mut(spec).min_nodes = positive(new.min);
                    asked_mut(spec).max_nodes = positive(new.max.unwrap_or(new.min));
                })
                .readmits()
                .key("NumNodes", 4, update::nodes)
                .key("ReqNodes", 8, update::nodes)
                .filter(
                    "nodes",
                    |spec| filter::write_nodes(asked(spec)),
                    filter::nodes,
                ),
            ),
        value("ntasks", "N")
            .short('n')
            .help("Make room for this many tasks")
            .requests("tasks", |asked, v| put(&mut asked.tasks, parse::count(v)))
            .change(
                while_pending(variant!(Tasks), |spec, new| asked_mut(spec).tasks = positive(new))
                    .readmits()
                    .key("NumTasks", 4, update::number)
                    .key("ReqProcs", 4, update::number)
                    .filter("tasks", |spec| json!(asked(spec).tasks), filter::nullable),
            )
            .change(
                while_pending(variant!(Cpus), |spec, cpus| {
                    let asked = asked_mut(spec);
                    asked.tasks = positive(cpus.div_ceil(asked.cpus_per_task.unwrap_or(1)));
                })
                .readmits()
                .key("NumCPUs", 4, update::number)
                .filter_reads("cpus"),
            ),
        value("ntasks-per-node", "N")
            .help("Put this many tasks on each node")
            .requests("tasks_per_node", |asked, v| put(&mut asked.tasks_per_node, parse::count(v)))
            .exports("SLURM_NTASKS_PER_NODE", |spec| Some(asked(spec).tasks_per_node?.to_string()))
            .change(
                while_pending(variant!(TasksPerNode), |spec, new| {
                    asked_mut(spec).tasks_per_node = positive(new)
                })
                .readmits()
                .needs_operator()
                .key("TasksPerNode", 2, update::number)
                .filter(
                    "tasks_per_node",
                    |spec| json!(asked(spec).tasks_per_node),
                    filter::nullable,
                ),
            )
            .shows("NtasksPerNode", |spec| display::number(asked(spec).tasks_per_node)),
        value("tasks-per-node", "N")
            .requests("tasks_per_node", |asked, v| put(&mut asked.tasks_per_node, parse::count(v))),
        value("cpus-per-task", "N")
            .short('c')
            .help("Give each task this many CPUs")
            .srun("SRUN_CPUS_PER_TASK")
            .requests("cpus_per_task", |asked, v| put(&mut asked.cpus_per_task, parse::count(v)))
            .change(
                while_pending(variant!(CpusPerTask), |spec, new| {
                    asked_mut(spec).cpus_per_task = positive(new)
                })
                .readmits()
                .replaces_default(|to, new| to.cpus_per_task = new.cpus_per_task)
                .key("CPUsPerTask", 4, update::number)
                .filter(
                    "cpus_per_task",
                    |spec| json!(asked(spec).cpus_per_task),
                    filter::nullable,
                ),
            ),
        value("mincpus", "N")
            .help("Take at least this many CPUs on each node")
            .requests("min_cpus_per_node", |asked, v| {
                put(&mut asked.min_cpus_per_node, parse::count(v))
            })
            .change(
                while_pending(variant!(MinCpusPerNode), |spec, new| {
                    asked_mut(spec).min_cpus_per_node = positive(new)
                })
                .readmits()
                .replaces_default(|to, new| to.min_cpus_per_node = new.min_cpus_per_node)
                .key("MinCPUsNode", 4, update::number)
                .filter(
                    "min_cpus_per_node",
                    |spec| json!(asked(spec).min_cpus_per_node),
                    filter::nullable,
                ),
            ),
        value("mem", "SIZE")
            .help("Take this much memory on each node; 0 is all of it")
            .sbatch("SBATCH_MEM_PER_NODE")
            .salloc("SALLOC_MEM_PER_NODE")
            .srun_outside_job("SLURM_MEM_PER_NODE")
            .hook("memory", CommandSideOption::Memory(memory::Per::Node))
            .exports("SLURM_MEM_PER_NODE", |spec| memory_per(spec, memory::Per::Node))
            .change(
                while_pending(variant!(Memory), |spec, new| asked_mut(spec).memory = Some(new))
                    .readmits()
                    .replaces_default(|to, new| to.memory = new.memory)
                    .key("MinMemoryCPU", 10, |v| update::memory(v, memory::Per::Cpu))
                    .key("MinMemoryNode", 10, |v| update::memory(v, memory::Per::Node))
                    .filter("memory", |spec| filter::write_memory(asked(spec)), filter::memory),
            ),
        value("mem-per-cpu", "SIZE")
            .help("Take this much memory for each CPU")
            .sbatch("SBATCH_MEM_PER_CPU")
            .salloc("SALLOC_MEM_PER_CPU")
            .srun_outside_job("SLURM_MEM_PER_CPU")
            .hook("memory", CommandSideOption::Memory(memory::Per::Cpu))
            .exports("SLURM_MEM_PER_CPU", |spec| memory_per(spec, memory::Per::Cpu)),
        value("mem-per-gpu", "SIZE")
            .help("Take this much memory for each GPU")
            .sbatch("SBATCH_MEM_PER_GPU")
            .salloc("SALLOC_MEM_PER_GPU")
            .srun_outside_job("SLURM_MEM_PER_GPU")
            .hook("memory", CommandSideOption::Memory(memory::Per::Gpu))
            .exports("SLURM_MEM_PER_GPU", |spec| memory_per(spec, memory::Per::Gpu)),
    ]
}

/// GPUs and other generic resources.
fn gpus() -> Vec<OptionRow> {
    vec![
        value("gres", "NAME[:TYPE][:N],...")
            .help("Take these GPUs or other resources on each node")
            .sbatch("SBATCH_GRES")
            .salloc("SALLOC_GRES")
            .srun("SLURM_STEP_GRES")
            .srun_outside_job("SLURM_GRES")
            .hook("gpus counted", CommandSideOption::Gres)
            .limit("the list of resources", PATH_BYTES, |spec| encoded_len(&asked(spec).counted))
            .change(
                while_pending(variant!(Gres), |spec, new| {
                    asked_mut(spec).gpus = new.gpus;
                    asked_mut(spec).same_gpus.clear();
                    asked_mut(spec).counted = new.counted;
                })
                .readmits()
                .key("Gres", 2, update::gres)
                .key("TresPerNode", 8, update::gres)
                .filter(
                    "gres",
                    |spec| filter::write_gres(asked(spec)),
                    filter::gres,
                ),
            ),
        value("gpus", "[TYPE:]N")
            .short('G')
            .help("Take this many GPUs in all")
            .sbatch("SBATCH_GPUS")
            .salloc("SALLOC_GPUS")
            .srun_outside_job("SLURM_GPUS")
            .hook("gpus", CommandSideOption::Gpus(gpu_request::Per::Job))
            .exports("SLURM_GPUS", |spec| gpus_per(spec, gpu_request::Per::Job))
            .limit("the GPU model", NAME_BYTES, |spec| {
                asked(spec).gpus.as_ref().map_or(0, |gpus| gpus.model.len())
            }),
        value("gpus-per-node", "[TYPE:]N")
            .help("Take this many GPUs on each node")
            .sbatch("SBATCH_GPUS_PER_NODE")
            .salloc("SALLOC_GPUS_PER_NODE")
            .srun_outside_job("SLURM_GPUS_PER_NODE")
            .hook("gpus", CommandSideOption::Gpus(gpu_request::Per::Node))
            .exports("SLURM_GPUS_PER_NODE", |spec| gpus_per(spec, gpu_request::Per::Node)),
        value("gpus-per-task", "[TYPE:]N")
            .help("Take this many GPUs for each task")
            .sbatch("SBATCH_GPUS_PER_TASK")
            .salloc("SALLOC_GPUS_PER_TASK")
            .srun_outside_job("SLURM_GPUS_PER_TASK")
            .hook("gpus", CommandSideOption::Gpus(gpu_request::Per::Task))
            .exports("SLURM_GPUS_PER_TASK", |spec| gpus_per(spec, gpu_request::Per::Task)),
        value("cpus-per-gpu", "N")
            .help("Take this many CPUs for each GPU")
            .sbatch("SBATCH_CPUS_PER_GPU")
            .salloc("SALLOC_CPUS_PER_GPU")
            .srun_outside_job("SLURM_CPUS_PER_GPU")
            .requests("cpus_per_gpu", |asked, v| put(&mut asked.cpus_per_gpu, parse::count(v)))
            .exports("SLURM_CPUS_PER_GPU", |spec| Some(asked(spec).cpus_per_gpu?.to_string()))
            .filter_reads("cpus_per_gpu", |spec| json!(asked(spec).cpus_per_gpu)),
    ]
}

/// Which nodes the job gets, and whether other jobs share them.
fn placement() -> Vec<OptionRow> {
    vec![
        optional("exclusive", "user")
            .help("Take whole nodes; with user, share them with your own jobs alone")
            .sbatch("SBATCH_EXCLUSIVE")
            .salloc("SALLOC_EXCLUSIVE")
            .srun("SLURM_EXCLUSIVE")
            .requests("exclusive exclusive_user", parse::exclusive)
            .change(
                while_pending(variant!(Exclusive), |spec, new| asked_mut(spec).exclusive = new)
                    .readmits()
                    .needs_operator()
                    .key("OverSubscribe", 2, update::exclusive)
                    .key("Shared", 2, update::exclusive)
                    .filter("exclusive", |spec| json!(asked(spec).exclusive), filter::nullable),
            ),
        flag("oversubscribe").short('s').help("Undo --exclusive; no CPU is ever shared").requests(
            "exclusive exclusive_user oversubscribe",
            |asked, _| {
                asked.oversubscribe = true;
                asked.exclusive = false;
                asked.exclusive_user = false;
                Ok(())
            },
        ),
        value("nodelist", "HOSTS")
            .short('w')
            .help("Include these nodes; a value with a slash is a file of them")
            .hook("required_nodes", CommandSideOption::NodeList)
            .limit("the list of required nodes", HOSTLIST_BYTES, |spec| {
                asked(spec).required_nodes.len()
            })
            .change(
                while_pending(variant!(RequiredNodes), |spec, new| {
                    asked_mut(spec).required_nodes = new
                })
                .readmits()
                .key("ReqNodeList", 8, update::text)
                .filter(
                    "required_nodes",
                    |spec| json!(asked(spec).required_nodes),
                    filter::nullable,
                ),
            ),
        value("nodefile", "FILE")
            .short('F')
            .help("Include the nodes that this file lists")
            .hook("required_nodes", CommandSideOption::NodeFile),
        value("exclude", "HOSTS")
            .short('x')
            .help("Stay off these nodes")
            .hook("excluded_nodes", CommandSideOption::ExcludedNodes)
            .limit("the list of excluded nodes", HOSTLIST_BYTES, |spec| {
                asked(spec).excluded_nodes.len()
            })
            .change(
                while_pending(variant!(ExcludedNodes), |spec, new| {
                    asked_mut(spec).excluded_nodes = new
                })
                .readmits()
                .key("ExcNodeList", 3, update::text)
                .filter(
                    "excluded_nodes",
                    |spec| json!(asked(spec).excluded_nodes),
                    filter::nullable,
                ),
            ),
    ]
}

/// Mail, and how nodes watch the job's memory.
fn monitoring() -> Vec<OptionRow> {
    vec![
        value("mail-type", "LIST")
            .help("Send mail on these events")
            .sets("mail_types", parse::mail_types)
            .limit("the mail types", NAME_BYTES, |spec| spec.mail_types.len())
            .change(
                any_time(variant!(MailTypes), |spec, new| spec.mail_types = new.types)
                    .key("MailType", 5, update::mail_types)
                    .filter("mail_types", filter::write_mail_types, filter::mail_types),
            )
            .shows("MailType", |spec| {
                let is_asked = !spec.mail_types.is_empty();
                display::formatted(is_asked.then(|| mail::format(spec.mail_types())))
            }),
        value("mail-user", "ADDRESS")
            .help("Where mail goes, if not to the owner")
            .sets("mail_user mail_attachment former_mail_attachments", |spec, v| {
                put(&mut spec.mail_user, parse::name(v))
            })
            .limit("the mail address", NAME_BYTES, |spec| spec.mail_user.len())
            .change(
                any_time(variant!(MailUser), private_texts::set_mail_user)
                    .key("MailUser", 5, update::text)
                    .filter("mail_user", |spec| json!(spec.mail_user), filter::nullable),
            )
            .shows("MailUser", |spec| {
                display::formatted(Some(private_texts::shown_mail_user(spec)))
            }),
        value("acctg-freq", "task=SECONDS")
            .help("Sample each task's memory at least this often")
            .sbatch("SBATCH_ACCTG_FREQ")
            .salloc("SALLOC_ACCTG_FREQ")
            .srun("SLURM_ACCTG_FREQ")
            .sets("sample_interval_s", |spec, v| {
                put(&mut spec.sample_interval_s, parse::sample_interval(v))
            })
            .exports("SLURM_ACCTG_FREQ", |spec| {
                positive(spec.sample_interval_s).map(|seconds| format!("task={seconds}"))
            }),
        optional("oom-kill-step", "0|1")
            .help("Kill a whole step when one of its processes runs out of memory")
            .srun("SLURM_OOM_KILL_STEP")
            .sets("oom_kills_step", |spec, v| put(&mut spec.oom_kills_step, parse::zero_or_one(v))),
    ]
}

/// The options of batch jobs. `srun` has options of its own for its tasks' input and output.
fn batch() -> Vec<OptionRow> {
    vec![
        value("output", "FILE")
            .short('o')
            .help("Write output here, not to slurm-%j.out")
            .only(&[Sbatch])
            .sbatch("SBATCH_OUTPUT")
            .sets("stdout", |spec, v| put(&mut spec.stdout, parse::file_pattern(v)))
            .limit("the output path", PATH_BYTES, |spec| spec.stdout.len())
            .change(
                while_pending(variant!(Stdout), |spec, new| spec.stdout = new)
                    .key("StdOut", 4, update::path)
                    .filter("stdout", |spec| filter::write_path(&spec.stdout), filter::path),
            ),
        value("error", "FILE")
            .short('e')
            .help("Write errors here, not with the output")
            .only(&[Sbatch])
            .sbatch("SBATCH_ERROR")
            .sets("stderr", |spec, v| put(&mut spec.stderr, parse::file_pattern(v)))
            .limit("the error path", PATH_BYTES, |spec| spec.stderr.len())
            .change(
                while_pending(variant!(Stderr), |spec, new| spec.stderr = new)
                    .key("StdErr", 4, update::path)
                    .filter("stderr", |spec| filter::write_path(&spec.stderr), filter::path),
            ),
        value("input", "FILE")
            .short('i')
            .help("Read input from here")
            .only(&[Sbatch])
            .sbatch("SBATCH_INPUT")
            .sets("stdin", |spec, v| put(&mut spec.stdin, parse::file_pattern(v)))
            .limit("the input path", PATH_BYTES, |spec| spec.stdin.len())
            .change(
                while_pending(variant!(Stdin), |spec, new| spec.stdin = new)
                    .key("StdIn", 4, update::path)
                    .filter("stdin", |spec| filter::write_path(&spec.stdin), filter::path),
            ),
        value("open-mode", "append|truncate")
            .help("Say what becomes of output that exists")
            .only(&[Sbatch, Srun])
            .sbatch("SBATCH_OPEN_MODE")
            .srun("SLURM_OPEN_MODE")
            .sets("append", |spec, v| put(&mut spec.append, parse::open_mode(v))),
        optional("requeue", "expedite")
            .help("Run the job again if its node is lost; with expedite, first and on its other nodes")
            .only(&[Sbatch])
            .sbatch("SBATCH_REQUEUE")
            .hook("requeue expedite", CommandSideOption::Requeue)
            .change(
                any_time(variant!(Requeue), |spec, new| spec.requeue = Some(new))
                    .key("Requeue", 4, update::switch)
                    .filter("requeue", |spec| json!(spec.requeue), filter::required),
            )
            .shows("Requeue", |spec| display::number(Some(spec.requeue())))
            .shows("Expedite", |spec| display::formatted(spec.expedite.then(|| "Yes".into()))),
        flag("no-requeue")
            .help("Never run the job again")
            .only(&[Sbatch])
            .sbatch("SBATCH_NO_REQUEUE")
            .sets("requeue expedite", |spec, _| {
                spec.expedite = false;
                put(&mut spec.requeue, Ok(false))
            }),
        value("array", "INDEXES")
            .short('a')
            .help(ARRAY_HELP)
            .only(&[Sbatch])
            .sbatch("SBATCH_ARRAY_INX")
            .sets("array", |spec, v| put(&mut spec.array, parse::long_list(v)))
            .limit("the array's indexes", LIST_BYTES, |spec| spec.array.len())
            .filter_reads("array", |spec| json!(spec.array))
            // The throttle belongs to the whole array, and changes by an event of its own.
            .change(
                any_time(variant!(ArrayThrottle), |_, _| ())
                    .key("ArrayTaskThrottle", 10, update::number)
                    .filter_reads("array_throttle"),
            ),
        value("kill-on-invalid-dep", "yes|no")
            .help("Cancel the job once its dependency can never be met")
            .only(&[Sbatch])
            .sets("kill_on_invalid_dependency", |spec, v| {
                put(&mut spec.kill_on_invalid_dependency, parse::yes_or_no(v))
            }),
    ]
}

/// Tuning and preferences. Without them the job still gets all that it asked for.
fn ignored() -> Vec<OptionRow> {
    vec![
        value("cpu-freq", "RANGE").srun("SLURM_CPU_FREQ_REQ").ignored(),
        value("delay-boot", "MINUTES").sbatch("SBATCH_DELAY_BOOT").ignored(),
        value("gpu-freq", "VALUE").sbatch("SBATCH_GPU_FREQ").ignored(),
        optional("resv-ports", "N").only(&[Sbatch, Salloc]).ignored(),
        flag("stepmgr").ignored(),
        value("profile", "LIST").sbatch("SBATCH_PROFILE").ignored(),
    ]
}

/// The options that are refused by name.
fn unsupported() -> Vec<OptionRow> {
    vec![
        value("bb", "SPEC").sbatch("SBATCH_BURST_BUFFER").salloc("SALLOC_BURST_BUFFER"),
        value("bbf", "FILE"),
        value("cluster-constraint", "FEATURES"),
        value("container", "BUNDLE")
            .sbatch("SBATCH_CONTAINER")
            .salloc("SALLOC_CONTAINER")
            .srun("SRUN_CONTAINER"),
        value("container-id", "ID"),
        value("context", "CONTEXT"),
        value("gid", "GROUP"),
        value("mcs-label", "LABEL"),
        flag("reboot"),
        value("thread-spec", "N").sbatch("SBATCH_THREAD_SPEC"),
        value("uid", "USER"),
    ]
}

/// The fields that the submitting command fills in by itself.
fn filled_in() -> Vec<OptionRow> {
    vec![
        without_option("kind")
            .filter_reads("kind", |spec| json!(spec.kind().as_str_name().to_ascii_lowercase())),
        without_option("submit_host")
            .limit("the submitting host's name", NAME_BYTES, |spec| spec.submit_host.len())
            .filter_reads("submit_host", |spec| json!(spec.submit_host)),
        without_option("undone_attempts undone_part"),
        without_option("submit_dir")
            .limit("the submitting directory", PATH_BYTES, |spec| spec.submit_dir.len()),
        without_option("command")
            .limit("the script's path", PATH_BYTES, |spec| spec.command.len())
            .filter_reads("command", |spec| filter::write_path(&spec.command))
            .shows("Command", |spec| display::text(&spec.command)),
    ]
}

// rustfmt does not format a row that holds a string this long.
const TIME_HELP: &str =
    "End the job after MINUTES, [HOURS:]MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]";
const ARRAY_HELP: &str =
    "Run once for each index of a list such as 0-9,20-40:5; %N after it runs N at a time";

/// The resources that the job asks for.
pub(super) fn asked(spec: &JobSpec) -> &Resources {
    static NOTHING: LazyLock<Resources> = LazyLock::new(Resources::default);
    spec.resources.as_ref().unwrap_or_else(|| &NOTHING)
}

pub(super) fn asked_mut(spec: &mut JobSpec) -> &mut Resources {
    spec.resources.get_or_insert_default()
}

/// A count or a time of 0 stands for none.
fn positive<T: Default + PartialOrd>(number: T) -> Option<T> {
    (number > T::default()).then_some(number)
}

fn set_qos(spec: &mut JobSpec, names: String) {
    spec.qos = names;
    spec.qos_choices.clear();
}

fn set_reservation(spec: &mut JobSpec, name: String) {
    spec.reservation = name;
    spec.is_drawn_in = false;
}

fn set_time_limit(spec: &mut JobSpec, minutes: u32) {
    spec.time_limit_minutes = positive(minutes).or(Some(Minutes::UNLIMITED.0));
}

fn extend_time_limit(spec: &mut JobSpec, minutes: i32) {
    let limit = spec.time_limit_minutes();
    if Minutes(limit) != Minutes::UNLIMITED {
        spec.time_limit_minutes = Some(limit.saturating_add_signed(minutes));
    }
}

fn encoded_len(list: &[Counted]) -> usize {
    list.iter().map(Message::encoded_len).sum()
}

fn memory_per(spec: &JobSpec, per: memory::Per) -> Option<String> {
    let memory = asked(spec).memory.filter(|memory| memory.per() == per && memory.mib > 0)?;
    Some(memory.mib.to_string())
}

/// `[TYPE:]N`.
pub(super) fn gpus_per(spec: &JobSpec, per: gpu_request::Per) -> Option<String> {
    let gpus = shape::gpus_per(asked(spec), per)?;
    let separator = if gpus.model.is_empty() { "" } else { ":" };
    Some(format!("{}{separator}{}", gpus.model, gpus.count))
}
