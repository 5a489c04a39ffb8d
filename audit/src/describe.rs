//! The sentence for each kind of event, as `muster log show`, `muster why` and the dashboard print it.

use jiff::tz::TimeZone;
use muster_client::visible::visible;
use muster_commands::queries::refusals::refusal_text;
use muster_commands::views::states;
use muster_proto::v1::ProgramKind;
use muster_proto::v1::change::{Action, Entity};
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::node_power::Wish;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Dependency, Hold, JobSpec, JobState, LoggedEvent, Outage, Outcome, Share, Stop, TaskRange,
    UnitId, User, erased, expedite_lapsed, memory, outcome,
};
use muster_slurm::changes;
pub(crate) use muster_slurm::changes::job::limit;
use muster_slurm::syntax::{array, counted, dependency, duration, gres, hostlist, signal, size};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::Mib;

use super::{describe_changes, log_time};

const EDITS_NAMED: usize = 8;
/// Stands for texts that have been erased, or that are not in the copy that is read.
const WITHHELD: &str = " (details withheld)";

/// Formats an event as one line: its index, time, cause and kind, and what happened.
pub(crate) fn line(logged: &LoggedEvent, zone: &TimeZone) -> String {
    let index = logged.index;
    let time = log_time::format(logged.time_ms, zone);
    let kind = &logged.kind;
    let line =
        format!("#{index:<5} {time} {:16} {kind:16} {}", who(logged), sentence(logged, zone));
    visible(line.as_bytes()).into()
}

/// Says what happened, and what the site's submit filter changed.
pub fn sentence(logged: &LoggedEvent, zone: &TimeZone) -> String {
    let amendments = logged.amendments.iter().map(|amendment| {
        if !amendment.attachment.is_empty() {
            return format!("; the filter changed {}{WITHHELD}", amendment.field);
        }
        format!(
            "; the filter changed {} from {} to {}",
            amendment.field, amendment.from, amendment.to
        )
    });
    with_changes(logged, zone) + &String::from_iter(amendments)
}

/// An event that changed something is told by its changes. Some kinds say more than their fields do,
/// and keep their own words before those.
fn with_changes(logged: &LoggedEvent, zone: &TimeZone) -> String {
    let Some(first) = logged.changes.first() else { return what(logged, zone) };
    let is_founding = (first.entity(), first.action()) == (Entity::Cluster, Action::Add);
    match logged.event.as_ref().and_then(|event| event.kind.as_ref()) {
        Some(Kind::Configured(_)) if is_founding => what(logged, zone),
        Some(
            Kind::JobUpdated(_)
            | Kind::JobRemarked(_)
            | Kind::NodesPowered(_)
            | Kind::NodeChanged(_)
            | Kind::JobHeld(_),
        ) if first.fields.is_empty() && logged.changes.len() == 1 => what(logged, zone),
        Some(Kind::NodeChanged(_) | Kind::JobHeld(_) | Kind::Unreserved(_)) => {
            format!("{}; {}", what(logged, zone), describe_changes::fields(first, zone))
        }
        _ => describe_changes::list(&logged.changes, logged.omitted_changes, zone),
    }
}

/// Names who caused an event: `USER@HOST`, `node:NAME` for a node's report, or `leader`.
pub fn who(logged: &LoggedEvent) -> String {
    match &logged.caller {
        Some(caller) => format!("{}@{}", name(caller.user.as_ref()), caller.host),
        None if logged.reporter.is_empty() => "leader".into(),
        None => format!("node:{}", logged.reporter),
    }
}

/// Gives a user's name, or the uid if the event has no name.
pub(crate) fn name(user: Option<&User>) -> String {
    let named = user.filter(|user| !user.name.is_empty()).map(|user| user.name.clone());
    named.unwrap_or_else(|| user.map_or(0, |user| user.uid).to_string())
}

fn program(kind: ProgramKind, serial: u64) -> String {
    format!("{} program {serial}", enum_words(kind.as_str_name(), "PROGRAM_KIND_"))
}

/// The match has no wildcard arm, so a new kind of event does not compile without a sentence.
fn what(logged: &LoggedEvent, zone: &TimeZone) -> String {
    let Some(event) = logged.event.as_ref().and_then(|event| event.kind.as_ref()) else {
        return "(this version does not know it)".into();
    };
    let job = format!("job {}", logged.job.as_ref().map_or(0, |job| job.id));
    let unit = |unit: Option<UnitId>| match unit.unwrap_or_default() {
        UnitId { job, step: Some(step), .. } => format!("step {job}.{step}"),
        _ => job.clone(),
    };
    let time = |time_ms| log_time::format(time_ms, zone);
    match event {
        Kind::Founded(it) => format!("the cluster is founded, with format {}", it.format_version),
        Kind::Configured(it) => {
            let nodes = it.nodes.len() as u64;
            let partitions = it.partitions.len() as u64;
            format!(
                "{} has {} and {}",
                it.cluster_name,
                counted(nodes, "node"),
                counted(partitions, "partition")
            )
        }
        Kind::PartitionUpdated(it) => {
            let nodes = counted(it.nodes.len() as u64, "node");
            format!(
                "partition {} is updated, and is {} with {nodes}",
                it.name,
                it.state().as_str_name()
            )
        }
        Kind::Forked(it) => {
            format!("the cluster goes on from one copy of its log, in epoch {}", it.epoch)
        }
        Kind::FormatRaised(format) => format!("the log is in format {format} from here on"),
        Kind::HostsInvited(it) if it.reuse.is_some() => {
            let id = muster_core::decide::invitation_id(&it.proof);
            format!("{} may join at every boot, with the token {id}", hostlist::fold(&it.hosts))
        }
        Kind::InvitationRevoked(proof) => {
            format!("the token {} is revoked", muster_core::decide::invitation_id(proof))
        }
        Kind::HostJoined(it) if it.by_reusable_token => {
            let id = muster_core::decide::invitation_id(&it.proof);
            format!("{} joins from {}, with the token {id}", it.host, it.address)
        }
        Kind::HostsInvited(it) => {
            let hosts = hostlist::fold(&it.hosts);
            let role = enum_words(it.role().as_str_name(), "HOST_ROLE_");
            format!("{hosts} may join as a {role} until {}", time(it.expires_ms))
        }
        Kind::HostJoined(it) => {
            format!("{} joins as a {}", it.host, enum_words(it.role().as_str_name(), "HOST_ROLE_"))
        }
        Kind::HostRevoked(it) => format!("the certificates of {} are refused", it.host),
        Kind::JobImported(it) => {
            format!(
                "{job} was {} at {}: {}",
                state(it.state()),
                time(it.end_ms),
                request(it.spec.as_ref())
            )
        }
        Kind::UsageImported(it) => {
            let balances = muster_slurm::syntax::counted(it.balances.len() as u64, "balance");
            format!("{balances} as of {}", time(it.taken_ms))
        }
        Kind::PeriodClosed(it) => {
            format!("the period from {} to {} is closed", time(it.start_ms), time(it.end_ms))
        }
        Kind::JobCredited(it) => {
            let attempt = it.attempt.unwrap_or_default().attempt;
            let ran = muster_slurm::syntax::duration::padded(it.ran_ms / 1000);
            let why =
                if it.reason.is_empty() { String::new() } else { format!(": {:?}", it.reason) };
            format!("attempt {attempt} of {job} is credited with the {ran} that it ran{why}")
        }
        Kind::JobIdsTaken(last) => format!("job ids up to {last} are taken"),
        Kind::OwnerKeyMade(it) => format!("user {} has a key for naming scripts", it.uid),
        Kind::NodeRegistered(it) => {
            format!("{} is at {}, booted {}", it.node, it.address, time(it.boot_ms))
        }
        Kind::NodeChanged(it) => format!("{} is {}", it.node, outage(it.outage.as_ref())),
        Kind::GpuError(it) => {
            let gpu = it.gpu.map_or("a GPU".into(), |index| format!("GPU {index}"));
            let holder = it.attempt.map_or(String::new(), |_| format!(", held by {job},"));
            let times = if it.count > 1 { format!(" ({} times)", it.count) } else { String::new() };
            let error = muster_slurm::xid::explain(it.xid);
            format!("{gpu} of {} ({}){holder} has {error}{times}", it.node, it.uuid)
        }
        Kind::SuspectsChanged(it) if it.nodes.is_empty() => "no node is a suspect".into(),
        Kind::SuspectsChanged(it) => format!("the suspects are {}", hostlist::fold(&it.nodes)),
        Kind::NodeRemarked(it) => {
            format!("{} has the comment {:?} and the extra {:?}", it.node, it.comment, it.extra)
        }
        Kind::NodesPowered(it) => {
            let power = it.power.clone().unwrap_or_default();
            let phase = enum_words(power.phase().as_str_name(), "");
            let wish = match power.wish() {
                Wish::None => String::new(),
                wish => format!(", and asked to {}", enum_words(wish.as_str_name(), "")),
            };
            format!("{}: {phase}{wish}", hostlist::fold(&it.nodes))
        }
        Kind::ProgramDue(it) => {
            let subject = if it.attempt.is_some() { &job } else { &it.nodes };
            format!("{} is due for {subject}", program(it.kind(), it.serial))
        }
        Kind::ProgramEnded(it) if it.failure.is_empty() => {
            format!("{} is done", program(it.kind(), it.serial))
        }
        Kind::ProgramEnded(it) => {
            format!("{} failed: {}", program(it.kind(), it.serial), it.failure)
        }
        Kind::JobReady(_) => format!("{job} is no longer configuring, and is launched"),
        Kind::CrontabSet(it) => match &it.crontab {
            Some(crontab) => {
                let jobs =
                    crontab.entries.iter().map(|it| format!("; job {} at {}", it.job, it.schedule));
                format!("{} has a new crontab{}", name(it.owner.as_ref()), String::from_iter(jobs))
            }
            None => format!("{} has no crontab", name(it.owner.as_ref())),
        },
        Kind::TokenIssued(it) => format!("{} has a token until {}", it.user, time(it.expires_ms)),
        Kind::JobAccruing(_) => format!("{job} begins to gain priority by its age"),
        Kind::JobRemarked(it) => {
            let set = changes::job::of_remarks(it).into_iter();
            let set = set.map(|(key, value)| format!(" {key}={value:?}"));
            format!("the record of {job} gets{}", String::from_iter(set))
        }
        Kind::Signalled(it) if !it.message.is_empty() => {
            format!("{} is told {:?}", unit(it.unit), it.message)
        }
        Kind::JobSubmitted(it) => {
            let array = if it.tasks.is_empty() {
                String::new()
            } else {
                format!(" with tasks {}", tasks(&it.tasks))
            };
            format!(
                "{job}{array}: {}{}",
                request(it.spec.as_ref()),
                dependency_suffix(it.dependency.as_ref())
            )
        }
        Kind::JobUpdated(it) if it.sizing.is_some() => format!("{job} is sized for its start"),
        Kind::JobUpdated(it) => {
            format!(
                "{job} is now {}{}",
                request(it.spec.as_ref()),
                dependency_suffix(it.dependency.as_ref())
            )
        }
        Kind::JobHeld(it) if it.hold() == Hold::None => format!("{job} is released"),
        Kind::JobHeld(it) => {
            format!("{job} is held ({})", enum_words(it.hold().as_str_name(), "HOLD_"))
        }
        Kind::TasksSplit(it) if it.job == 0 => format!("{job} loses tasks {}", tasks(&it.tasks)),
        Kind::TasksSplit(it) => {
            format!("{job} takes tasks {} from job {}", tasks(&it.tasks), it.from)
        }
        Kind::ArrayThrottled(it) if it.throttle == 0 => {
            format!("array {} may run any number at once", it.array)
        }
        Kind::ArrayThrottled(it) => format!("array {} may run {} at once", it.array, it.throttle),
        Kind::JobStarted(it) => {
            let allocation = it.allocation.clone().unwrap_or_default();
            let early = if it.backfilled { ", by backfill" } else { "" };
            format!(
                "{job} starts in {} on {}{early}",
                allocation.partition,
                resources_on_nodes(&allocation.shares)
            )
        }
        Kind::StepStarted(it) => {
            let shares = Vec::from_iter(it.shares.iter().filter_map(|part| part.share.clone()));
            format!("{} starts on {}", unit(it.unit), resources_on_nodes(&shares))
        }
        Kind::Signalled(it) => format!(
            "{} is sent {}",
            unit(it.unit),
            signal::format(it.signal.unwrap_or_default().number)
        ),
        Kind::JobThawed(it) => {
            format!(
                "{job} has been frozen for {} s in all, for want of a lease",
                it.frozen_ms / 1000
            )
        }
        Kind::JobShrunk(it) => {
            let left = it.left.unwrap_or_default().nodes;
            format!(
                "{job} loses {}, and runs on with {left} of its nodes",
                hostlist::fold(&it.nodes)
            )
        }
        Kind::JobExpedited(it) if it.kept_nodes.is_empty() => format!("{job} is first in line"),
        Kind::JobExpedited(it) => format!(
            "{job} is first in line, and keeps {} until {}",
            hostlist::fold(&it.kept_nodes),
            time(it.kept_until_ms)
        ),
        Kind::ExpediteLapsed(it) => format!("{job} {}", lapse(it.cause())),
        Kind::JobWarned(_) => format!("{job} is warned of its time limit"),
        Kind::JobSuspended(it) => {
            format!("{job} is {}", if it.suspended { "suspended" } else { "resumed" })
        }
        Kind::JobPreempted(it) => {
            format!("{job} is to make way for {} by {}", preemptor(it.by), time(it.grace_end_ms))
        }
        Kind::Stopping(it) => format!(
            "{} is told to stop: {}",
            unit(it.unit),
            cause(&it.stop.clone().unwrap_or_default())
        ),
        Kind::ShareEnded(it) => {
            format!(
                "{} is over on {}{}",
                unit(it.unit),
                it.node,
                outcome_suffix(it.outcome.as_ref())
            )
        }
        Kind::StepEnded(it) => {
            format!(
                "{} is {}{}",
                unit(it.unit),
                state(it.state()),
                outcome_suffix(it.outcome.as_ref())
            )
        }
        Kind::JobEnded(it) => {
            let again = if it.requeue { ", and goes back to the queue" } else { "" };
            format!("{job} is {}{}{again}", state(it.state()), outcome_suffix(it.outcome.as_ref()))
        }
        Kind::JobRevived(it) => match &it.restored {
            Some(restored) => format!("{job} is back as it was before #{}", restored.undoes),
            None => format!("{job} had ended, and goes back to the queue"),
        },
        Kind::Undone(it) => format!("the events that follow undo #{}", it.index),
        Kind::JobAgeRestored(it) => {
            format!("{job} has its age back, from {}", time(it.eligible_ms()))
        }
        Kind::Reserved(it) => {
            let part = if it.parts.is_empty() { "" } else { "part of " };
            let nodes =
                (!it.nodes.is_empty()).then(|| format!("{part}{}", hostlist::fold(&it.nodes)));
            let held = nodes.into_iter().chain(it.licenses.iter().map(gres::format_counted));
            format!(
                "{} has {} from {} to {}",
                it.name,
                Vec::from_iter(held).join(" and "),
                time(it.start_ms),
                time(it.end_ms)
            )
        }
        Kind::Unreserved(name) => format!("{name} is over"),
        Kind::DirectoryEdited(it) => {
            let edits =
                Vec::from_iter(it.edits.iter().flat_map(|it| &it.kind).take(EDITS_NAMED).map(edit));
            format!(
                "{}{}",
                edits.join(", "),
                if it.edits.len() > edits.len() {
                    format!(" and {} more", it.edits.len() - edits.len())
                } else {
                    String::new()
                }
            )
        }
        Kind::UsageDecayed(it) => match it.factor_billionths {
            0 => "usage is reset".into(),
            factor @ ..1_000_000_000 => format!("usage is multiplied by 0.{factor:09}"),
            _ => "fair shares are noted".into(),
        },
        Kind::MilestonePassed(it) => {
            format!("{job} reaches {}", enum_words(it.kind().as_str_name(), "MAIL_TYPE_"))
        }
        Kind::MailDue(it) => format!(
            "mail {} is due for {job}: {}",
            it.serial,
            enum_words(it.kind().as_str_name(), "MAIL_TYPE_")
        ),
        Kind::MailHandled(it) => {
            format!("mail {} is {}", it.serial, if it.delivered { "sent" } else { "given up" })
        }
        Kind::RequestRefused(it) => {
            let job = it.job.map(|_| format!(" of {job}")).unwrap_or_default();
            let more = if it.omitted > 0 {
                format!(" ({} more were not logged)", it.omitted)
            } else {
                String::new()
            };
            let refusal = it.refusal.clone().unwrap_or_default();
            let withheld = if refusal.attachment.is_empty() { "" } else { WITHHELD };
            format!("{}{job} is refused: {}{withheld}{more}", it.call, refusal_text(&refusal))
        }
        Kind::PayloadRead(it) => {
            format!("the script and environment of {}'s {job} are read", name(it.owner.as_ref()))
        }
        Kind::Erased(it) => {
            let whose = match (it.job, &it.owner) {
                (Some(_), _) => format!("of {job}"),
                (None, Some(owner)) => format!("of {}", name(Some(owner))),
                // Format 1 logs no cause. Of the erasures that name no job or owner, only this kind has
                // a caller.
                (None, None) if logged.caller.is_some() => "that held environments".into(),
                (None, None) if it.cause() == erased::Cause::MinJobAge => {
                    "older than MinJobAge".into()
                }
                (None, None) => "older than ScriptRetention".into(),
            };
            format!("erased {} {whose}", counted(it.attachments.len() as u64, "attachment"))
        }
    }
}

/// Writes a protobuf enum's value in lower case and without its prefix.
fn enum_words(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_ascii_lowercase().replace('_', " ")
}

pub fn state(state: JobState) -> &'static str {
    states::of(state).long
}

fn tasks(ranges: &[TaskRange]) -> String {
    array::format(&TaskSet::from_ranges(ranges).unwrap_or_default())
}

pub fn outage(outage: Option<&Outage>) -> String {
    match outage {
        None => "in service".into(),
        Some(outage) if outage.down && outage.drained => {
            format!("down and drained: {}", outage.reason)
        }
        Some(outage) => {
            format!("{}: {}", if outage.down { "down" } else { "drained" }, outage.reason)
        }
    }
}

fn request(spec: Option<&JobSpec>) -> String {
    let spec = spec.cloned().unwrap_or_default();
    let asked = spec.resources.clone().unwrap_or_default();
    let memory = asked.memory.map(|memory| {
        let per = match memory.per() {
            memory::Per::Node => "",
            memory::Per::Cpu => "-per-cpu",
            memory::Per::Gpu => "-per-gpu",
        };
        format!("mem{per}={}", size::format(Mib(memory.mib)))
    });
    let counts = [
        ("nodes", asked.min_nodes),
        ("ntasks", asked.tasks),
        ("ntasks-per-node", asked.tasks_per_node),
        ("cpus-per-task", asked.cpus_per_task),
    ];
    let counts = counts.into_iter().filter_map(|(name, count)| Some(format!("{name}={}", count?)));
    let head = format!(
        "{:?} partition={} account={} qos={} time={}",
        spec.name,
        spec.partitions.join(","),
        spec.account,
        spec.qos,
        limit(spec.time_limit_minutes())
    );
    let rest = counts.chain(memory).chain(asked.gpus.as_ref().map(gres::format_request));
    let favours = [
        spec.priority.map(|priority| format!("priority={priority}")),
        (spec.nice != 0).then(|| format!("nice={}", spec.nice)),
        (!spec.reservation.is_empty()).then(|| format!("reservation={}", spec.reservation)),
    ];
    Vec::from_iter([head].into_iter().chain(rest).chain(favours.into_iter().flatten())).join(" ")
}

fn dependency_suffix(dependency: Option<&Dependency>) -> String {
    let shown = dependency.map(|awaited| {
        let conditions =
            awaited.conditions.iter().map(|condition| dependency::format(condition, false));
        format!(
            " dependency={}",
            Vec::from_iter(conditions).join(if awaited.any { "?" } else { "," })
        )
    });
    shown.unwrap_or_default()
}

fn resources_on_nodes(shares: &[Share]) -> String {
    let sum = |count: fn(&Share) -> u64| shares.iter().map(count).sum::<u64>();
    let gpus = match sum(|it| it.gpus.len() as u64) {
        0 => String::new(),
        gpus => format!(", {}", counted(gpus, "GPU")),
    };
    let nodes = hostlist::fold(shares.iter().map(|share| &share.node));
    let cpus = counted(sum(|it| it.cpus.len() as u64), "CPU");
    match sum(|it| it.memory_mib) {
        0 => format!("{nodes} with {cpus}{gpus}"),
        mib => format!("{nodes} with {cpus}{gpus} and {}", size::format(Mib(mib))),
    }
}

/// The preemptor's id is 0 where `PrivateData` hides it.
fn preemptor(id: u64) -> String {
    if id == 0 { "another job".into() } else { format!("job {id}") }
}

pub(crate) fn cause(stop: &Stop) -> String {
    match stop.cause() {
        Cause::Cancelled => "it was cancelled".into(),
        Cause::Requeued => "it was requeued".into(),
        Cause::NodeLost => format!("its node {} was lost", stop.node),
        Cause::Preempted => format!("it had to make way for {}", preemptor(stop.by_job)),
        Cause::Finished => "its work was over".into(),
        Cause::Abandoned => "its srun or salloc was silent for InactiveLimit".into(),
        Cause::BudgetSpent => "a GrpWall or GrpTRESMins was used up".into(),
        Cause::IdleGpus => {
            format!("its GPUs were idle for {}", duration::padded(stop.idle_s.into()))
        }
        Cause::ReservationEnded => "its reservation ended".into(),
        Cause::DependencyFailed => "its dependency could never be met".into(),
        Cause::Deadline => "it could no longer finish by its deadline".into(),
        Cause::Superseded | Cause::Unspecified => "no cause is known".into(),
    }
}

fn lapse(cause: expedite_lapsed::Cause) -> &'static str {
    use expedite_lapsed::Cause::*;
    match cause {
        KeepTime => "keeps its nodes no longer: their time is up",
        Barred => "keeps its nodes no longer: it waits for more than nodes",
        Held => "is no longer expedited: it is held",
        Changed => "is no longer expedited: it asks for more or other resources",
        Outranked => "is no longer expedited: a job that may preempt it waits",
    }
}

fn outcome_suffix(outcome: Option<&Outcome>) -> String {
    match outcome {
        None => String::new(),
        Some(outcome) if !outcome.detail.is_empty() => format!(": {}", outcome.detail),
        Some(outcome) if outcome.kind() != outcome::Kind::Ran => {
            format!(": {}", enum_words(outcome.kind().as_str_name(), ""))
        }
        Some(outcome) if outcome.signal > 0 => format!(" by {}", signal::format(outcome.signal)),
        Some(outcome) => format!(" with exit code {}", outcome.exit_code),
    }
}

fn edit(edit: &Edit) -> String {
    match edit {
        Edit::Account(it) => format!("set account {}", it.name),
        Edit::Person(it) if it.level == 0 => format!("set user {}", it.name),
        Edit::Person(it) => {
            format!("set user {} ({})", it.name, enum_words(it.level().as_str_name(), ""))
        }
        Edit::Association(it) => {
            format!("set association {} ({})", it.id, [&*it.account, &it.user].join(" ").trim_end())
        }
        Edit::Qos(it) => format!("set QOS {}", it.name),
        Edit::RemoveAccount(name) => format!("remove account {name}"),
        Edit::RemovePerson(name) => format!("remove user {name}"),
        Edit::RemoveAssociation(id) => format!("remove association {id}"),
        Edit::RemoveQos(name) => format!("remove QOS {name}"),
        Edit::ResetAssociation(id) => format!("reset the usage of association {id}"),
        Edit::RenamePerson(it) => format!("rename user {} to {}", it.from, it.to),
        Edit::ResetQos(name) => format!("reset the usage of QOS {name}"),
    }
}
