//! The command line of `sacct`.

use std::ops::RangeInclusive;

use muster_client::console;
use muster_client::console::Exit;
use muster_slurm::syntax::{duration, hostlist, number};

use super::select::SacctSelection;
use crate::accounting::columns;
use crate::accounting::columns::ColumnOptions;
use crate::accounting::fields::FIELDS;
use crate::host::users;
use crate::json;
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, parts, set};
use crate::table::MemoryUnits;
use crate::views::{states, target};

pub const DEFAULT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
pub const BRIEF: &str = "JobID,State,ExitCode";
pub const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,\
    AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,\
    MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,\
    ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,\
    MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,\
    ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,\
    TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,\
    TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot";

#[derive(Default)]
pub struct SacctSettings {
    pub selection: SacctSelection,
    pub column_options: ColumnOptions,
    /// The lists of `--brief` and `--long`, which follow those of `--format`.
    pub presets: Vec<&'static str>,
    pub delimiter: Option<String>,
    pub truncate: bool,
    pub by_task: bool,
    pub expands_patterns: bool,
    pub json: bool,
    pub fixed_units: Option<MemoryUnits>,
    pub no_convert: bool,
    pub text: Option<PayloadText>,
}

parts!(SacctSettings { column_options: ColumnOptions });

/// A part of a job's payload, shown in place of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadText {
    Script,
    Environment,
}

type O = Opt<SacctSettings>;

pub fn command() -> CommandSyntax<SacctSettings> {
    let mut options = filters();
    options.extend(displays());
    options.extend(ColumnOptions::options());
    options.extend([
        O::flag("local").satisfied("Show this cluster alone"),
        O::flag("federation").satisfied("The same, since a cluster is in no federation"),
        O::optional("whole-hetjob", "yes|no")
            .satisfied("The id of a heterogeneous job always stands for all its components"),
        O::flag("use-local-uid").ignored(),
        O::flag("verbose").short('v').ignored(),
        O::value("associations", "IDS").short('x').does("Jobs of these associations", |s, v| {
            let ids = v.list().iter().map(|id| id.parse()).collect::<Result<_, _>>();
            let invalid = |_| Exit::error(format_args!("Invalid association id: {}", v.text()));
            set(&mut s.selection.associations, ids.map_err(invalid)?)
        }),
        O::flag("completion").short('c'),
        O::value("file", "FILE").short('f'),
        O::value("flags", "FLAGS")
            .short('F')
            .does("Jobs that were started in these ways, such as SchedBackfill", |s, v| {
                add(&mut s.selection.flags, v.list())
            }),
        O::value("reason", "REASONS")
            .short('R')
            .does("Jobs that wait for these reasons", |s, v| {
                add(&mut s.selection.reasons, v.list())
            }),
        json::option(|s: &mut SacctSettings, v| json::choose(&mut s.json, v)),
        json::yaml(),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ]);
    CommandSyntax {
        name: "sacct",
        operands: "",
        summary: "List jobs, past and present, with what they used. By default: yours, since midnight.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

fn filters() -> Vec<O> {
    let clusters = |s: &mut SacctSettings, v: OptionValue| set(&mut s.selection.clusters, v.list());
    vec![
        O::value("accounts", "NAMES")
            .short('A')
            .does("Jobs of these accounts", |s, v| add(&mut s.selection.filter.accounts, v.list())),
        O::flag("allclusters").short('L').satisfied("Jobs of every cluster, which is this one"),
        O::flag("allusers")
            .short('a')
            .does("Jobs of every user", |s, _| set(&mut s.selection.all_users, true)),
        O::value("clusters", "NAMES").short('M').does("This cluster's name, or all", clusters),
        O::value("cluster", "NAMES").short('M').does("", clusters),
        O::value("constraints", "FEATURES")
            .short('C')
            .does("Jobs that asked for these features", |s, v| {
                add(&mut s.selection.features, v.list())
            }),
        O::flag("duplicates").short('D').does("Every attempt of a requeued job", |s, _| {
            set(&mut s.selection.every_attempt, true)
        }),
        O::value("endtime", "TIME").short('E').does("Jobs up to this time", |s, v| {
            set(&mut s.selection.until, Some(v.text().into()))
        }),
        O::value("group", "GROUPS").short('g').does("Jobs of these groups", take_groups),
        O::value("gid", "GROUPS").short('g').does("", take_groups),
        O::value("jobs", "JOB[.STEP],...").short('j').does("These jobs", take_jobs),
        O::value("name", "NAMES")
            .does("Jobs of these names", |s, v| add(&mut s.selection.filter.names, v.list())),
        O::value("ncpus", "MIN[-MAX]").short('I').does("Jobs with so many CPUs", |s, v| {
            set(&mut s.selection.cpus, Some(range(v, "cpu")?))
        }),
        O::value("nnodes", "MIN[-MAX]").short('i').does("Jobs with so many nodes", |s, v| {
            set(&mut s.selection.nodes, Some(range(v, "node")?))
        }),
        O::value("nodelist", "NODES").short('N').does("Jobs on any of these nodes", |s, v| {
            hostlist::expand(&v.text()).map_err(Exit::error)?;
            set(&mut s.selection.filter.nodes, v.text().into())
        }),
        O::value("partition", "NAMES").short('r').does("Jobs in these partitions", |s, v| {
            add(&mut s.selection.filter.partitions, v.list())
        }),
        O::value("qos", "NAMES").short('q').does("Jobs of these qualities of service", |s, v| {
            add(&mut s.selection.filter.qos, v.list())
        }),
        O::value("starttime", "TIME")
            .short('S')
            .does("Jobs from this time", |s, v| set(&mut s.selection.since, Some(v.text().into()))),
        O::value("state", "STATES")
            .short('s')
            .does("Jobs that were in these states between the two times", take_states),
        O::value("timelimit-min", "TIME").short('k').does("Jobs with this time limit", |s, v| {
            set(&mut s.selection.least_minutes, Some(minutes(v)?))
        }),
        O::value("timelimit-max", "TIME")
            .short('K')
            .does("Makes --timelimit-min a range", |s, v| {
                set(&mut s.selection.most_minutes, Some(minutes(v)?))
            }),
        O::value("user", "USERS").short('u').does("Jobs of these users", take_users),
        O::value("uid", "USERS").short('u').does("", take_users),
        O::value("wckeys", "KEYS")
            .short('W')
            .does("Jobs with these keys", |s, v| add(&mut s.selection.filter.wckeys, v.list())),
    ]
}

fn displays() -> Vec<O> {
    vec![
        O::flag("allocations")
            .short('X')
            .does("No steps", |s, _| set(&mut s.selection.no_steps, true)),
        O::flag("array")
            .does("A row for each task that has not started", |s, _| set(&mut s.by_task, true)),
        O::flag("expand-patterns").does("Fill in the patterns in the names of files", |s, _| {
            set(&mut s.expands_patterns, true)
        }),
        O::flag("batch-script").short('B').does("Print the scripts of --jobs", |s, _| {
            set(&mut s.text, Some(PayloadText::Script))
        }),
        O::flag("brief")
            .short('b')
            .does("The id, state and exit code", |s, _| add(&mut s.presets, [BRIEF])),
        O::value("delimiter", "TEXT").does("In place of | in parsable rows", |s, v| {
            set(&mut s.delimiter, Some(v.text().into()))
        }),
        O::flag("env-vars").does("Print the environments of --jobs", |s, _| {
            set(&mut s.text, Some(PayloadText::Environment))
        }),
        O::flag("helpformat").short('e').does("List the fields", |_, _| {
            console::print(columns::names(&Vec::from_iter(FIELDS))).and(Err(Exit::silent(0)))
        }),
        O::flag("long").short('l').does("Many fields", |s, _| add(&mut s.presets, [LONG])),
        O::flag("noconvert")
            .does("Memory in the units that it is kept in", |s, _| set(&mut s.no_convert, true)),
        O::flag("truncate")
            .short('T')
            .does("Cut jobs' times to those asked about", |s, _| set(&mut s.truncate, true)),
        O::value("units", "K|M|G|T|P").does("Memory in this unit", take_units),
    ]
}

/// Appends to a list, so that an option that is given twice adds up.
fn add<T>(list: &mut Vec<T>, more: impl IntoIterator<Item = T>) -> Result<(), Exit> {
    list.extend(more);
    Ok(())
}

pub fn fatal(message: impl std::fmt::Display) -> Exit {
    Exit::silent(1).and_named(format_args!("fatal: {message}"))
}

fn take_jobs(settings: &mut SacctSettings, list: OptionValue) -> Result<(), Exit> {
    target::split(&list.text()).filter(|text| !text.is_empty()).try_for_each(|text| {
        let added = settings.selection.add_job(text);
        added.ok_or_else(|| fatal(format_args!("Bad job/step specified: {text}")))
    })
}

fn take_users(settings: &mut SacctSettings, list: OptionValue) -> Result<(), Exit> {
    if list.text() == "-1" {
        return set(&mut settings.selection.all_users, true);
    }
    settings.selection.all_users = false;
    add(&mut settings.selection.filter.uids, ids(list, "user", users::uid)?)
}

fn take_groups(settings: &mut SacctSettings, list: OptionValue) -> Result<(), Exit> {
    add(&mut settings.selection.filter.gids, ids(list, "group", users::gid)?)
}

fn ids(list: OptionValue, kind: &str, look_up: fn(&str) -> Option<u32>) -> Result<Vec<u32>, Exit> {
    let id = |name: &String| {
        look_up(name).ok_or_else(|| Exit::error(format!("Invalid {kind} id: {name}")))
    };
    list.list().iter().map(id).collect()
}

fn take_states(settings: &mut SacctSettings, list: OptionValue) -> Result<(), Exit> {
    list.list().iter().try_for_each(|text| {
        let unknown = || fatal(format_args!("unrecognized job state value '{text}'"));
        add(&mut settings.selection.states, [states::parse(text).ok_or_else(unknown)?])
    })
}

fn take_units(settings: &mut SacctSettings, value: OptionValue) -> Result<(), Exit> {
    let letter = value.text().chars().next().unwrap_or(' ');
    let units = MemoryUnits::fixed(letter).ok_or_else(|| {
        Exit::error(format_args!("Invalid unit type '{letter}'. Possible options are 'KMGTP'"))
            .and_named("fatal: Invalid unit type")
    })?;
    set(&mut settings.fixed_units, Some(units))
}

fn range(value: OptionValue, kind: &str) -> Result<RangeInclusive<u64>, Exit> {
    let text = value.text();
    let (least, most) = text.split_once('-').unwrap_or((&text, &text));
    number(least).zip(number(most)).map(|(least, most)| least..=most).ok_or_else(|| {
        Exit::error(format_args!("Invalid numeric value \"{text}\" for requested {kind} range."))
    })
}

fn minutes(value: OptionValue) -> Result<u32, Exit> {
    let limit = duration::parse_limit(&value.text());
    Ok(limit.map_err(|_| fatal("Invalid time limit specification"))?.0)
}
