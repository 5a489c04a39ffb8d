//! The command line of `squeue`, and the query that it produces.

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::{JobFilter, JobState, QueueQuery};
use muster_slurm::syntax::hostlist;

use crate::host::users;
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, parts, set};
use crate::table::MemoryUnits;
use crate::table::listing::ListingOptions;
use crate::views;
use crate::views::states::{JobStateName, LIVE};
use crate::views::target::JobSelector;
use crate::views::{states, target};

#[derive(Default)]
pub struct SqueueSettings {
    pub listing: ListingOptions,
    pub sort: Option<String>,
    pub units: MemoryUnits,
    pub start: bool,
    pub steps: bool,
    pub only_state: bool,
    pub not_mine: bool,
    pub expands_patterns: bool,
    /// Whether a pending job has a row for each of its partitions.
    pub by_partition: bool,
    /// Whether each task of an array has a row.
    pub by_task: bool,
    pub partitions: Option<Vec<String>>,
    pub nodes: Option<Vec<String>>,
    pub jobs: Option<Vec<JobSelector>>,
    /// Whether `-j` or `-s` came without its list, which may then follow as an operand.
    awaits_list: bool,
    /// Whether jobs in hidden partitions are shown.
    pub all: bool,
    accounts: Option<Vec<String>>,
    names: Option<Vec<String>>,
    qos: Option<Vec<String>>,
    states: Option<Vec<&'static JobStateName>>,
    uids: Option<Vec<u32>>,
    licenses: Option<Vec<String>>,
    reservations: Option<Vec<String>>,
}

parts!(SqueueSettings { listing: ListingOptions });

pub fn command() -> CommandSyntax<SqueueSettings> {
    type O = Opt<SqueueSettings>;
    let mut options = vec![
        O::value("account", "ACCOUNTS")
            .short('A')
            .env(&["SQUEUE_ACCOUNT"])
            .does("Jobs of these accounts", |s, v| set(&mut s.accounts, Some(v.list()))),
        O::flag("all")
            .short('a')
            .env(&["SQUEUE_ALL"])
            .does("Jobs in hidden partitions too", |s, _| set(&mut s.all, true)),
        O::flag("array")
            .short('r')
            .env(&["SQUEUE_ARRAY"])
            .does("A row for each task of an array", |s, _| set(&mut s.by_task, true)),
        O::flag("expand-patterns").does("Fill in the patterns in the names of files", |s, _| {
            set(&mut s.expands_patterns, true)
        }),
        O::flag("hide").does("No jobs in hidden partitions", |s, _| set(&mut s.all, false)),
        O::optional("jobs", "IDS").short('j').does("These jobs", |s, v| s.take_list(v)),
        O::value("licenses", "NAMES")
            .short('L')
            .env(&["SQUEUE_LICENSES"])
            .does("Jobs that use these licences", |s, v| set(&mut s.licenses, Some(v.list()))),
        O::flag("me")
            .does("Your own jobs", |s, _| set(&mut s.uids, Some(vec![users::current_uid()]))),
        O::value("name", "NAMES")
            .short('n')
            .env(&["SQUEUE_NAMES"])
            .does("Jobs of these names", |s, v| set(&mut s.names, Some(v.list()))),
        O::flag("noconvert")
            .does("Memory in mebibytes", |s, _| set(&mut s.units, MemoryUnits::Original)),
        O::value("nodelist", "NODES").short('w').does("Jobs on these nodes", take_nodes),
        O::value("nodes", "NODES").short('w').does("", take_nodes),
        O::flag("notme").does("The jobs of other users", |s, _| set(&mut s.not_mine, true)),
        O::flag("only-job-state").does("Only ids and states", |s, _| set(&mut s.only_state, true)),
        O::value("partitions", "NAMES")
            .short('p')
            .env(&["SQUEUE_PARTITION"])
            .does("Jobs in these partitions", |s, v| set(&mut s.partitions, Some(v.list()))),
        O::flag("priority")
            .short('P')
            .env(&["SQUEUE_PRIORITY"])
            .does("A row for each partition of a pending job", |s, _| {
                set(&mut s.by_partition, true)
            }),
        O::value("qos", "NAMES")
            .short('q')
            .env(&["SQUEUE_QOS"])
            .does("Jobs of these qualities of service", |s, v| set(&mut s.qos, Some(v.list()))),
        O::value("reservation", "NAME")
            .short('R')
            .does("Jobs in this reservation", |s, v| set(&mut s.reservations, Some(v.list()))),
        O::flag("sibling").satisfied("Siblings in a federation, of which there are none"),
        O::value("sort", "KEYS")
            .short('S')
            .env(&["SQUEUE_SORT"])
            .does("Sort by these letters of --format; - reverses one", |s, v| {
                set(&mut s.sort, Some(v.text().into()))
            }),
        O::flag("start").does("Pending jobs, by expected start", |s, _| set(&mut s.start, true)),
        O::value("states", "STATES")
            .short('t')
            .env(&["SQUEUE_STATES"])
            .does("Jobs in these states, or all", |s, v| set(&mut s.states, Some(state_list(v)?))),
        O::optional("steps", "IDS").short('s').does("List steps in place of jobs", |s, v| {
            s.steps = true;
            s.take_list(v)
        }),
        O::value("users", "USERS")
            .short('u')
            .env(&["SQUEUE_USERS"])
            .does("Jobs of these users", |s, v| set(&mut s.uids, Some(uid_list(v)))),
    ];
    options.extend(ListingOptions::options());
    CommandSyntax {
        name: "squeue",
        operands: "",
        summary: "List the jobs that are pending or running.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SqueueSettings {
    pub fn take_operands(&mut self, operands: &[std::ffi::OsString]) -> Result<(), Exit> {
        for operand in operands {
            if !std::mem::take(&mut self.awaits_list) {
                return Err(Exit::error(format_args!(
                    "Unrecognized option: {}",
                    operand.display()
                )));
            }
            self.take_list(OptionValue::new("jobs", Some(operand)))?;
        }
        Ok(())
    }

    pub fn query(&self) -> QueueQuery {
        let states = self.job_states();
        let filter = JobFilter {
            uids: self.uids.clone().unwrap_or_default(),
            names: self.names.clone().unwrap_or_default(),
            partitions: self.partitions.clone().unwrap_or_default(),
            accounts: self.accounts.clone().unwrap_or_default(),
            qos: self.qos.clone().unwrap_or_default(),
            states: states.iter().map(|&state| state.into()).collect(),
            nodes: hostlist::fold(self.nodes.iter().flatten()),
            licenses: self.licenses.clone().unwrap_or_default(),
            reservations: self.reservations.clone().unwrap_or_default(),
            ..self.jobs.as_ref().map(target::filter).unwrap_or_default()
        };
        // An empty list, as an unset shell variable gives, must not select every job for a script.
        let lists = [
            &self.names,
            &self.partitions,
            &self.accounts,
            &self.qos,
            &self.nodes,
            &self.licenses,
            &self.reservations,
        ];
        let impossible = lists.into_iter().flatten().any(Vec::is_empty)
            || states.is_empty()
            || self.jobs.as_ref().is_some_and(Vec::is_empty)
            || self.uids.is_some() && filter.uids.is_empty();
        QueueQuery {
            filter: Some(if impossible { views::no_job() } else { filter }),
            recently_ended: states.iter().any(|state| !LIVE.contains(state)),
            skip_hidden: !self.all && self.jobs.is_none() && self.partitions.is_none(),
            steps: self.steps,
            ..QueueQuery::default()
        }
    }

    fn job_states(&self) -> Vec<JobState> {
        match &self.states {
            _ if self.steps => vec![JobState::Running, JobState::Completing, JobState::Suspended],
            Some(names) => names.iter().filter_map(|name| name.state).collect(),
            None if self.start => vec![JobState::Pending],
            None => LIVE.into(),
        }
    }

    fn take_list(&mut self, list: OptionValue) -> Result<(), Exit> {
        if list.given.is_none() {
            return set(&mut self.awaits_list, true);
        }
        let list = list.text();
        let ids = target::split(&list).filter(|text| !text.is_empty()).map(|text| {
            let id = JobSelector::parse(text).filter(|id| id.job > 0);
            id.ok_or_else(|| Exit::error(format_args!("Invalid job id: {text}")))
        });
        self.jobs = Some(ids.collect::<Result<_, _>>()?);
        Ok(())
    }
}

fn take_nodes(settings: &mut SqueueSettings, list: OptionValue) -> Result<(), Exit> {
    let nodes = settings.nodes.insert(hostlist::expand(&list.text()).map_err(Exit::error)?);
    for node in nodes.iter_mut().filter(|node| *node == "localhost") {
        let host = nix::unistd::gethostname().map_err(Exit::error)?;
        *node = host.to_string_lossy().split('.').next().unwrap_or_default().into();
    }
    Ok(())
}

fn state_list(list: OptionValue) -> Result<Vec<&'static JobStateName>, Exit> {
    if list.text().eq_ignore_ascii_case("all") {
        return Ok(states::NAMES.iter().collect());
    }
    let invalid = |text: &str| {
        let valid: Vec<_> = states::NAMES.iter().map(|name| name.long).collect();
        Exit::error(format_args!("Invalid job state specified: {text}"))
            .and_error(format_args!("Valid job states include: {}", valid.join(",")))
            .and_bare("")
    };
    list.list().iter().map(|text| states::parse(text).ok_or_else(|| invalid(text))).collect()
}

/// Resolves the users. An unknown user is reported and left out.
fn uid_list(list: OptionValue) -> Vec<u32> {
    let known = list.list().into_iter().filter_map(|user| {
        let uid = users::uid(&user);
        if uid.is_none() {
            console::complain("squeue", &Exit::error(format!("Invalid user: {user}")).and_bare(""));
        }
        uid
    });
    known.collect()
}
