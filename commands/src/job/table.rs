//! The options that describe a job, whichever command submits it.

use muster_proto::v1::gpu_request::Per::{Job as PerJob, Node as PerNode, Task as PerTask};
use muster_proto::v1::memory::Per;
use muster_slurm::syntax::signal;

use super::Job;
use super::value::{self, count, hosts, name, parsed};
use crate::options::{Opt, Value, put};

/// The variables of each option that has some.
pub type Variables = &'static [(&'static str, &'static [&'static str])];

/// A command's `own` rows take the place of any common ones with their names.
pub fn options_with<S: AsMut<Job>>(
    own: impl IntoIterator<Item = Opt<S>>,
    variables: Variables,
) -> Vec<Opt<S>> {
    let (own, mut options) = (Vec::from_iter(own), common());
    options.retain(|common| own.iter().all(|row| row.long != common.long));
    options.extend(own);
    for (long, names) in variables {
        let row = options.iter_mut().find(|row| row.long == *long);
        row.expect("a variable belongs to an option").variables = names;
    }
    options
}

fn common<S: AsMut<Job>>() -> Vec<Opt<S>> {
    let clusters = |s: &mut S, v: Value| put(&mut s.as_mut().clusters, Ok(v.list()));
    vec![
        Opt::<S>::value("job-name", "NAME")
            .short('J')
            .does("Name the job", |s, v| put(&mut s.as_mut().name, name(v).map(Some))),
        Opt::<S>::value("partition", "LIST")
            .short('p')
            .does("Run in the first of these partitions that has room", |s, v| {
                put(&mut s.as_mut().spec.partitions, Ok(v.list()))
            }),
        Opt::<S>::value("account", "NAME")
            .short('A')
            .does("Charge this account", |s, v| put(&mut s.as_mut().spec.account, name(v))),
        Opt::<S>::value("qos", "NAME")
            .short('q')
            .does("Use this quality of service", |s, v| put(&mut s.as_mut().spec.qos, name(v))),
        Opt::<S>::value("comment", "TEXT")
            .does("Keep a remark with the job", |s, v| put(&mut s.as_mut().spec.comment, name(v))),
        Opt::<S>::value("wckey", "KEY").does("Keep a workload key with the job", |s, v| {
            put(&mut s.as_mut().spec.wckey, name(v))
        }),
        Opt::<S>::value("time", "LIMIT").short('t').does(
            "End the job after MINUTES, [HOURS:]MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]",
            |s, v| value::time(s.as_mut(), v),
        ),
        Opt::<S>::value("begin", "TIME")
            .short('b')
            .does("Start no sooner than this, such as 16:00 or now+1hour", |s, v| {
                put(&mut s.as_mut().spec.begin_ms, value::moment(v).map(Some))
            }),
        Opt::<S>::value("deadline", "TIME")
            .does("Give the job up once its time limit would take it past this", |s, v| {
                put(&mut s.as_mut().spec.deadline_ms, value::moment(v).map(Some))
            }),
        Opt::<S>::value("dependency", "LIST")
            .short('d')
            .does("Wait for other jobs, as in afterok:12:13,singleton", |s, v| {
                put(&mut s.as_mut().spec.dependency, value::long_list(v))
            }),
        Opt::<S>::value("signal", "[B:]SIGNAL[@SECONDS]")
            .does("Signal the steps, or with B: the script, so long before the limit", |s, v| {
                put(&mut s.as_mut().spec.warning, parsed(v, signal::parse_warning).map(Some))
            }),
        Opt::<S>::value("priority", "N|TOP")
            .does("Set the job's priority, as an administrator", |s, v| {
                value::priority(s.as_mut(), v)
            }),
        Opt::<S>::value("reservation", "NAME")
            .does("Run in this reservation", |s, v| put(&mut s.as_mut().spec.reservation, name(v))),
        Opt::<S>::value("licenses", "NAME[:N],...")
            .short('L')
            .does("Take these licences", |s, v| {
                put(&mut s.as_mut().spec.licenses, value::licenses(&v.text()))
            }),
        Opt::<S>::value("constraint", "FEATURES")
            .short('C')
            .does("Use nodes with these features, as in a&b, a|b, [a|b] or [a*2&b*4]", |s, v| {
                put(&mut s.as_mut().resources.constraint, name(v))
            }),
        Opt::<S>::value("tmp", "SIZE").does("Use nodes with this much temporary disk", |s, v| {
            put(&mut s.as_mut().resources.tmp_disk_mib, value::whole_size(v).map(|it| it.0))
        }),
        Opt::<S>::value("clusters", "NAME")
            .short('M')
            .does("This cluster's name, or all", clusters),
        Opt::<S>::value("cluster", "NAME").short('M').does("", clusters),
        Opt::<S>::flag("hold")
            .short('H')
            .does("Keep the job pending until it is released", |s, _| {
                put(&mut s.as_mut().spec.hold, Ok(true))
            }),
        Opt::<S>::optional("nice", "N")
            .does("Lower the job's priority by N, or by 100", |s, v| value::nice(s.as_mut(), v)),
        Opt::<S>::value("chdir", "DIR").short('D').does("Run in this directory", |s, v| {
            put(&mut s.as_mut().directory, Ok(Some(v.os().into())))
        }),
        Opt::<S>::value("nodes", "MIN[-MAX]")
            .short('N')
            .does("Use this many nodes", |s, v| value::nodes(s.as_mut(), v)),
        Opt::<S>::value("ntasks", "N").short('n').does("Make room for this many tasks", |s, v| {
            put(&mut s.as_mut().resources.tasks, count(v))
        }),
        Opt::<S>::value("ntasks-per-node", "N").does("Put this many tasks on each node", |s, v| {
            put(&mut s.as_mut().resources.tasks_per_node, count(v))
        }),
        Opt::<S>::value("tasks-per-node", "N")
            .does("", |s, v| put(&mut s.as_mut().resources.tasks_per_node, count(v))),
        Opt::<S>::value("cpus-per-task", "N")
            .short('c')
            .does("Give each task this many CPUs", |s, v| {
                put(&mut s.as_mut().resources.cpus_per_task, count(v))
            }),
        Opt::<S>::value("mincpus", "N")
            .does("Take at least this many CPUs on each node", |s, v| {
                put(&mut s.as_mut().resources.min_cpus_per_node, count(v))
            }),
        Opt::<S>::value("mem", "SIZE")
            .does("Take this much memory on each node; 0 is all of it", |s, v| {
                value::memory(s.as_mut(), v, Per::Node)
            }),
        Opt::<S>::value("mem-per-cpu", "SIZE")
            .does("Take this much memory for each CPU", |s, v| {
                value::memory(s.as_mut(), v, Per::Cpu)
            }),
        Opt::<S>::value("mem-per-gpu", "SIZE")
            .does("Take this much memory for each GPU", |s, v| {
                value::memory(s.as_mut(), v, Per::Gpu)
            }),
        Opt::<S>::value("gres", "NAME[:TYPE][:N],...")
            .does("Take these GPUs or other resources on each node", |s, v| {
                value::generic_resources(s.as_mut(), v)
            }),
        Opt::<S>::value("gpus", "[TYPE:]N")
            .short('G')
            .does("Take this many GPUs in all", |s, v| value::gpus(s.as_mut(), v, PerJob)),
        Opt::<S>::value("gpus-per-node", "[TYPE:]N")
            .does("Take this many GPUs on each node", |s, v| value::gpus(s.as_mut(), v, PerNode)),
        Opt::<S>::value("gpus-per-task", "[TYPE:]N")
            .does("Take this many GPUs for each task", |s, v| value::gpus(s.as_mut(), v, PerTask)),
        Opt::<S>::value("cpus-per-gpu", "N").does("Take this many CPUs for each GPU", |s, v| {
            put(&mut s.as_mut().resources.cpus_per_gpu, count(v))
        }),
        Opt::<S>::optional("exclusive", "user")
            .does("Take whole nodes; with user, share them with your own jobs alone", |s, v| {
                value::exclusive(s.as_mut(), v)
            }),
        Opt::<S>::flag("oversubscribe").short('s').does(
            "Undo --exclusive; no CPU is ever shared",
            |s, _| {
                s.as_mut().resources.exclusive_user = false;
                put(&mut s.as_mut().resources.exclusive, Ok(false))
            },
        ),
        Opt::<S>::value("nodelist", "HOSTS")
            .short('w')
            .does("Include these nodes; a value with a slash is a file of them", |s, v| {
                put(&mut s.as_mut().resources.required_nodes, hosts(v))
            }),
        Opt::<S>::value("nodefile", "FILE")
            .short('F')
            .does("Include the nodes that this file lists", |s, v| {
                put(&mut s.as_mut().resources.required_nodes, value::host_file(v))
            }),
        Opt::<S>::value("exclude", "HOSTS").short('x').does("Stay off these nodes", |s, v| {
            put(&mut s.as_mut().resources.excluded_nodes, hosts(v))
        }),
        Opt::<S>::value("mail-type", "LIST")
            .does("Send mail on these events", |s, v| value::mail_types(s.as_mut(), v)),
        Opt::<S>::value("mail-user", "ADDRESS")
            .does("Where mail goes, if not to the owner", |s, v| {
                put(&mut s.as_mut().spec.mail_user, name(v))
            }),
        Opt::<S>::value("acctg-freq", "task=SECONDS")
            .does("Sample each task's memory at least this often", |s, v| {
                put(&mut s.as_mut().spec.sample_interval_s, value::sample_interval(v))
            }),
        Opt::<S>::optional("oom-kill-step", "0|1")
            .does("Kill a whole step when one of its processes runs out of memory", |s, v| {
                put(&mut s.as_mut().spec.oom_kills_step, value::zero_or_one(v).map(Some))
            }),
        // Tuning and wishes: without them the job still gets all that it asked for.
        Opt::value("cpu-freq", "RANGE").ignored(),
        Opt::value("delay-boot", "MINUTES").ignored(),
        Opt::value("distribution", "METHOD").short('m').ignored(),
        Opt::value("gpu-bind", "TYPE").ignored(),
        Opt::value("gpu-freq", "VALUE").ignored(),
        Opt::value("gres-flags", "FLAGS").ignored(),
        Opt::value("hint", "TYPE").ignored(),
        Opt::value("mem-bind", "TYPE").ignored(),
        Opt::value("power", "FLAGS").ignored(),
        Opt::value("prefer", "FEATURES").ignored(),
        Opt::value("profile", "LIST").ignored(),
        Opt::flag("spread-job").ignored(),
        Opt::value("switches", "N[@TIME]").ignored(),
        Opt::value("time-min", "LIMIT").ignored(),
        Opt::flag("use-min-nodes").ignored(),
        Opt::value("bb", "SPEC"),
        Opt::value("bbf", "FILE"),
        Opt::value("cluster-constraint", "FEATURES"),
        Opt::value("container", "BUNDLE"),
        Opt::value("context", "CONTEXT"),
        Opt::flag("contiguous"),
        Opt::value("core-spec", "N").short('S'),
        Opt::value("cores-per-socket", "N"),
        Opt::value("extra-node-info", "S[:C[:T]]").short('B'),
        Opt::value("gid", "GROUP"),
        Opt::value("gpus-per-socket", "[TYPE:]N"),
        Opt::value("mcs-label", "LABEL"),
        Opt::value("network", "TYPE"),
        Opt::optional("no-kill", "off").short('k'),
        Opt::value("ntasks-per-core", "N"),
        Opt::value("ntasks-per-gpu", "N"),
        Opt::value("ntasks-per-socket", "N"),
        Opt::value("ntasks-per-tres", "N"),
        Opt::flag("overcommit").short('O'),
        Opt::flag("reboot"),
        Opt::value("sockets-per-node", "N"),
        Opt::value("thread-spec", "N"),
        Opt::value("threads-per-core", "N"),
        Opt::value("uid", "USER"),
    ]
}
