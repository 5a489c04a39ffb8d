//! Why a job waits, in plain words. Every verdict here is the scheduler's; this only finds the numbers.

use std::collections::BTreeSet;

use muster_proto::v1::condition::Kind as Condition;
use muster_proto::v1::explanation::Jobs;
use muster_proto::v1::{self, Explanation, Hold};
use muster_slurm::syntax::{array, counted, duration, hostlist, size};
use muster_slurm::units::{JobId, Mib, Time};

use super::reason::Barrier;
use super::{Sight, Viewer, smaller};
use crate::policy::limits::{Excess, Source};
use crate::schedule::reserved::{self, is_open};
use crate::schedule::{
    Blocked, Blocker, Demand, Gpus, Group, Memory, Obstacle, Rank, Tenant, Veto, Wait, blocked,
    candidates, dependency, place, wait,
};
use crate::state::{Job, Load, NodeIndex, Partition};

/// Of each list of jobs.
const JOBS_NAMED: usize = 10;

const NEVER: &str = "It can never start as it stands.";

struct Explainer<'a> {
    viewer: &'a Viewer<'a>,
    sight: &'a Sight<'a>,
    job: &'a Job,
    /// Whether the queue and the running jobs are searched for those that it waits for.
    searches: bool,
    causes: Vec<String>,
    is_barred: bool,
    ahead: Vec<JobId>,
    in_the_way: BTreeSet<JobId>,
}

impl Viewer<'_> {
    /// For a pending job. The viewer's outlook should have a fresh forecast of it.
    pub fn explain(&self, job: &Job, sight: &Sight) -> Explanation {
        let it = self.inquire(job, sight, true);
        let is_in_line = wait(self.state, job).is_ok();
        let alternatives = if is_in_line { smaller::alternatives(self, job) } else { Vec::new() };
        let (ahead, in_the_way) = (it.list(&it.ahead), it.list(&it.in_the_way));
        Explanation { causes: it.causes, ahead, in_the_way, alternatives, is_barred: it.is_barred }
    }

    /// Cheap enough for each job of a list.
    pub fn explain_briefly(&self, job: &Job, sight: &Sight) -> String {
        self.inquire(job, sight, false).causes.join(" ")
    }

    fn inquire<'a>(&'a self, job: &'a Job, sight: &'a Sight, searches: bool) -> Explainer<'a> {
        let (causes, ahead, in_the_way) = Default::default();
        let mut it = Explainer {
            viewer: self,
            sight,
            job,
            searches,
            causes,
            is_barred: false,
            ahead,
            in_the_way,
        };
        let blocked = blocked(self.state, job.uid(), &job.spec);
        let is_hopeless = blocked.is_some();
        blocked.into_iter().for_each(|blocked| it.never(&blocked));
        match wait(self.state, job) {
            Err(wait) => it.out_of_line(wait),
            Ok(_) if is_hopeless => {}
            Ok(ready) => {
                let layout = self.state.layout();
                let partitions = job.partitions().iter().filter_map(|it| layout.find_partition(it));
                it.is_barred = true;
                partitions.for_each(|partition| it.in_line(partition, ready.since));
            }
        }
        it
    }
}

impl Explainer<'_> {
    fn never(&mut self, blocked: &[Blocked]) {
        self.is_barred = true;
        self.causes.push(NEVER.into());
        for Blocked { partition, demand, blocker } in blocked {
            let cause = match *blocker {
                Blocker::Obstacle(obstacle) => self.obstacle(obstacle, partition, demand),
                Blocker::Veto(veto) => self.veto(veto, partition),
            };
            self.causes.push(cause);
        }
        // No job's end would help.
        self.in_the_way.clear();
    }

    fn out_of_line(&mut self, wait: Wait) {
        let (state, job) = (self.viewer.state, self.job);
        let reservation = &job.spec.reservation;
        self.causes.push(match wait {
            Wait::Held => format!("{} `scontrol release {}` lets it go.", held(job.hold), job.id()),
            Wait::Dependency(_) => return self.dependencies(),
            Wait::Begin(time) => format!("It was told to begin {} from now.", self.until(time)),
            Wait::Reservation(time) => {
                format!("Its reservation {reservation} begins {} from now.", self.until(time))
            }
            Wait::NoReservation => {
                format!("{NEVER} Its reservation {reservation} is gone, or no longer admits it.")
            }
            Wait::Throttle => {
                let parts = state.kin().parts(job.family()).filter_map(|id| state.job(id));
                self.in_the_way.extend(parts.filter(|it| !it.is_pending()).map(|it| it.id()));
                let most = state.array(job.family()).map_or(0, |array| array.throttle);
                let running = counted(state.kin().running(job.family()).into(), "task");
                format!("Its array has {running} running, and may have {most} at once.")
            }
        });
    }

    fn dependencies(&mut self) {
        let (state, job) = (self.viewer.state, self.job);
        if dependency::is_hopeless(state, job) {
            self.causes.push(format!(
                "Its dependency can never be met. Cancel it, or clear that with `scontrol update JobId={} Dependency=`.",
                job.id()
            ));
        } else if job.dependency.as_ref().is_some_and(|it| it.any) {
            self.causes.push("Any one of these will do.".into());
        }
        let mut unmet = self.sight.unmet(job);
        unmet.sort_by_key(|(_, has_failed)| !has_failed);
        for (condition, has_failed) in unmet.iter().take(JOBS_NAMED) {
            let fate = if *has_failed { ", and that can no longer happen" } else { "" };
            self.causes.push(format!("It waits for {}{fate}.", awaited(condition)));
        }
        if let Some(more @ 1..) = unmet.len().checked_sub(JOBS_NAMED) {
            self.causes.push(format!("It also waits for {}.", counted(more as u64, "other job")));
        }
        for (condition, _) in unmet {
            let family = match condition.kind() {
                Condition::Singleton => state.kin().first_namesake(job).unwrap_or_default(),
                _ => JobId(condition.job),
            };
            let parts = state.kin().parts(family).chain([family]);
            self.in_the_way.extend(parts.filter(|id| state.job(*id).is_some()));
        }
    }

    fn in_line(&mut self, partition: &Partition, since: Time) {
        let (state, job, name) = (self.viewer.state, self.job, &partition.config.name);
        let demand = Demand::new(&job.spec, &partition.config, state);
        let barrier = self.viewer.reasons.barred(job, &demand, partition);
        self.is_barred &= matches!(barrier, Some(Barrier::Closed(_) | Barrier::Veto(_)))
            || matches!(barrier, Some(Barrier::Obstacle(it)) if it != Obstacle::Licenses);
        let cause = match barrier {
            None if self.searches => return self.compete(partition, &demand, since),
            None => format!("{} It waits for its turn in the partition {name}.", needs(&demand)),
            Some(Barrier::Closed(state)) => {
                format!("The partition {name} is {}.", state.as_str_name())
            }
            Some(Barrier::Obstacle(obstacle)) => self.obstacle(obstacle, partition, &demand),
            Some(Barrier::Veto(veto)) => self.veto(veto, partition),
            Some(Barrier::Reserved(by)) => {
                match by.filter(|it| self.sight.reservations().contains(it)) {
                    Some(it) => format!(
                        "It would run into the reservation {}, which has {} from {} to {} from now.",
                        it.name,
                        hostlist::fold(&it.nodes),
                        self.until(Time(it.start_ms)),
                        self.until(Time(it.end_ms))
                    ),
                    None => format!("It would run into a reservation of nodes of {name}."),
                }
            }
            Some(Barrier::Unavailable(required)) => {
                let out = candidates(&demand, partition, state).into_iter();
                let out = out.filter(|node| !self.viewer.reasons.in_service(*node));
                let out = hostlist::fold(out.map(|node| &state.layout().node(node).name));
                let out = if required.is_empty() { out } else { required };
                format!(
                    "It needs nodes of {name} that are out of service or not responding: {out}."
                )
            }
        };
        self.causes.push(cause);
    }

    fn veto(&mut self, veto: Veto, partition: &Partition) -> String {
        let name = &partition.config.name;
        match veto {
            Veto::Limit(excess) => self.limit(excess),
            Veto::Bar(bar) => format!("The partition {name} {}.", bar.describe(&self.job.spec)),
            Veto::Deadline => {
                format!("Its time limit in the partition {name} would end after its deadline.")
            }
        }
    }

    fn obstacle(&mut self, obstacle: Obstacle, partition: &Partition, demand: &Demand) -> String {
        let (state, name) = (self.viewer.state, &partition.config.name);
        match obstacle {
            Obstacle::TimeLimit => {
                let [asked, most] = [demand.time_limit, demand.longest].map(|limit| {
                    limit
                        .duration()
                        .map_or("unlimited time".into(), |it| duration::compact(it.as_secs()))
                });
                format!("It asks for {asked}, and the partition {name} allows {most}.")
            }
            Obstacle::NodeLimit => {
                let (fewest, most) = demand.node_limits;
                let most = most.min(partition.nodes.len() as u32);
                let asked = counted(demand.min_nodes.into(), "node");
                format!("It asks for {asked}, and the partition {name} allows {fewest} to {most}.")
            }
            Obstacle::Size => {
                let room = |node| {
                    let all = state.layout().capacity(node).clone();
                    Load { cpus: all.cpus.min(demand.max_cpus_per_node.unwrap_or(u32::MAX)), ..all }
                };
                let has = self.room(&partition.nodes, room);
                format!(
                    "{} The partition {name} could not give that even if idle: it has {has}.",
                    needs(demand)
                )
            }
            Obstacle::Licenses => {
                let asks = |job: &Job| {
                    job.spec
                        .licenses
                        .iter()
                        .any(|it| self.job.spec.licenses.iter().any(|own| own.name == it.name))
                };
                self.in_the_way.extend(self.running(asks));
                let kinds = state.config().licenses.iter().enumerate();
                let short = kinds.filter_map(|(kind, all)| {
                    let free = all.count.saturating_sub(state.licenses_in_use().count(kind));
                    let asked = demand.licenses.count(kind);
                    (asked > free).then(|| {
                        format!("{asked} of {}, with {free} of {} free", all.name, all.count)
                    })
                });
                format!("It needs licences: {}.", Vec::from_iter(short).join("; "))
            }
        }
    }

    fn limit(&mut self, Excess { rule, own, others }: Excess) -> String {
        let state = self.viewer.state;
        let whose = match rule.source {
            Source::Qos(qos) => format!("the QOS {}", qos.name),
            Source::Association(it) if it.user.is_empty() => format!("the account {}", it.account),
            Source::Association(it) => format!("{} in the account {}", it.user, it.account),
        };
        let limit = format!("The limit {} of {whose} holds it", rule.setting());
        let Some(scope) = rule.scope(self.job.uid(), &self.job.spec) else {
            return format!("{limit}: it counts for {own}.");
        };
        if own == 0 {
            return format!("{limit}: {others} have been used.");
        }
        let counts =
            |job: &Job| state.scopes(job.uid(), &job.spec, job.partitions()).contains(&scope);
        self.in_the_way.extend(self.running(counts));
        format!("{limit}: other jobs count for {others}, and it would add {own}.")
    }

    fn running(&self, is_in_the_way: impl Fn(&Job) -> bool) -> Vec<JobId> {
        let all = self.viewer.state.running().take_while(|_| self.searches);
        all.filter(|job| is_in_the_way(job)).map(Job::id).collect()
    }

    /// Nothing bars the job but those that run and those that are ahead of it.
    fn compete(&mut self, partition: &Partition, demand: &Demand, since: Time) {
        let (viewer, name) = (self.viewer, &partition.config.name);
        let (state, span) = (viewer.state, reserved::span(viewer.state, demand, viewer.now));
        let open = |node| viewer.reasons.in_service(node) && is_open(state, demand, node, &span);
        let nodes =
            Vec::from_iter(candidates(demand, partition, state).into_iter().filter(|it| open(*it)));
        let ahead = self.ahead_in(partition, demand, since);
        let tenant = Tenant::new(self.job, Some(partition));
        let room = |node| tenant.room(state, 0, node);
        let fits = place(demand, partition, state, |it| open(it).then(|| room(it))?).is_some();
        self.causes.push(match (fits, ahead.len()) {
            (true, 0) => format!("The partition {name} has room for it, and it is next."),
            (true, _) => format!(
                "The partition {name} has room for it, but keeps that for the jobs ahead of it."
            ),
            (false, _) => {
                let free = self.room(&nodes, |node| room(node).unwrap_or_default());
                format!("{} Free in the partition {name} are {free}.", needs(demand))
            }
        });
        if !fits {
            self.neighbours(partition, tenant, &nodes);
        }
        if self.ahead.is_empty() {
            self.ahead = ahead;
        }
        // With a forecast, only those that have to end on the nodes that it is to get.
        let forecast = viewer.outlook.forecasts.get(&self.job.id());
        let names = match forecast {
            Some(forecast) => hostlist::expand(&forecast.nodes).unwrap_or_default(),
            None => nodes.iter().map(|node| state.layout().node(*node).name.clone()).collect(),
        };
        let start = forecast.map_or(Time::FOR_EVER, |forecast| Time(forecast.start_ms));
        let running = names.iter().flat_map(|name| state.jobs_on(name));
        let ending = running.filter(|job| job.expiry(viewer.now).is_some_and(|it| it <= start));
        self.in_the_way.extend(ending.map(|job| job.id()));
    }

    /// Why the job may not have what is idle on some of `nodes`.
    fn neighbours(&mut self, partition: &Partition, tenant: Tenant, nodes: &[NodeIndex]) {
        let state = self.viewer.state;
        let kept = nodes.iter().filter(|node| tenant.is_kept_off(state, **node));
        let kept = hostlist::fold(kept.map(|node| &state.layout().node(*node).name));
        match tenant.excludes_others {
            _ if kept.is_empty() => {}
            true => self.causes.push(format!(
                "It shares no node with another user, and others have jobs on {kept}."
            )),
            false => self.causes.push(format!("Other users have {kept} to themselves.")),
        }
        self.causes.extend(partition.config.max_cpus_per_node.map(|most| {
            let (name, most) = (&partition.config.name, counted(most.into(), "CPU"));
            format!("The jobs of {name} may have {most} of a node together (MaxCPUsPerNode).")
        }));
    }

    fn ahead_in(&self, partition: &Partition, demand: &Demand, since: Time) -> Vec<JobId> {
        let (state, priorities) =
            (self.viewer.state, Some(&self.viewer.reasons.findings.priorities));
        let group = Group::new(self.job, partition, demand.clone());
        let own = Rank::new(state, self.job, since).turn(state, priorities, partition, &group);
        let mut ahead = BTreeSet::new();
        for (group, ranks) in state.queue(partition).groups() {
            let turns = ranks.iter().filter_map(|it| it.turn(state, priorities, partition, group));
            let mut turns = turns.take_while(|turn| Some(*turn) < own).peekable();
            let first = turns.peek().and_then(|turn| state.job(turn.rank.job));
            if first.is_some_and(|it| {
                self.viewer.reasons.barred(it, &group.demand, partition).is_none()
            }) {
                ahead.extend(turns);
            }
        }
        ahead.into_iter().map(|turn| turn.rank.job).collect()
    }

    /// What some nodes offer together, and the most of each on any one.
    fn room(&self, nodes: &[NodeIndex], room: impl Fn(NodeIndex) -> Load) -> String {
        let (mut all, mut most) = ([0; 3], [0; 3]);
        for node in nodes {
            let (room, groups) = (room(*node), self.viewer.state.layout().node(*node).gpus.len());
            let own = [room.cpus.into(), room.memory.0, (0..groups).map(|it| room.count(it)).sum()];
            all = std::array::from_fn(|unit| all[unit] + own[unit]);
            most = std::array::from_fn(|unit| most[unit].max(own[unit]));
        }
        let wants_gpus = self.job.spec.resources.as_ref().is_some_and(|it| it.gpus.is_some());
        let [all, most] =
            [all, most].map(|it| amounts(it[0], Mib(it[1]), wants_gpus.then_some(it[2])));
        match nodes.len() {
            1 => format!("{all} on 1 node"),
            count => format!("{all} on {count} nodes, and on any one at most {most}"),
        }
    }

    fn until(&self, time: Time) -> String {
        duration::compact(time.since(self.viewer.now).as_secs())
    }

    fn list<'b>(&self, ids: impl IntoIterator<Item = &'b JobId>) -> Option<Jobs> {
        let jobs = Vec::from_iter(ids.into_iter().filter_map(|id| self.viewer.state.job(*id)));
        let seen = jobs.iter().filter(|job| self.sight.sees_job(job)).take(JOBS_NAMED);
        let ids = Vec::from_iter(seen.map(|job| match &job.part {
            Some(part) if job.task_count() == 1 => {
                format!("{}_{}", part.array, array::format(&part.tasks))
            }
            Some(part) => format!("{}_[{:.40}]", part.array, array::format(&part.tasks)),
            None => job.id().to_string(),
        }));
        (!jobs.is_empty()).then(|| Jobs { more: (jobs.len() - ids.len()) as u64, ids })
    }
}

fn held(hold: Hold) -> &'static str {
    match hold {
        Hold::None | Hold::User => "It is held.",
        Hold::Admin => "An administrator holds it, and only an administrator's",
        Hold::RequeueLimit => {
            "It is held, having been requeued as often as MaxBatchRequeue allows."
        }
        Hold::Requeued | Hold::RequeuedSpecial => "It was requeued and held.",
        Hold::SpecialExit => "It is held, since it exited with a code of RequeueExitHold.",
        Hold::PrologFailed => "It is held, since a node's Prolog failed for it.",
    }
}

fn awaited(condition: &v1::Condition) -> String {
    let task = condition.task.map(|task| format!("_{task}")).unwrap_or_default();
    let job = format!("job {}{task}", condition.job);
    match (condition.kind(), condition.delay_minutes) {
        (Condition::After, 0) => format!("{job} to start"),
        (Condition::After, delay) => {
            format!("{} after {job} starts", counted(delay.into(), "minute"))
        }
        (Condition::AfterAny, _) => format!("{job} to end"),
        (Condition::AfterOk, _) => format!("{job} to succeed"),
        (Condition::AfterNotOk, _) => format!("{job} to fail"),
        (Condition::AfterCorr, _) => format!("the matching task of {job} to succeed"),
        (Condition::Singleton, _) => "the owner's earlier jobs of the same name to end".into(),
    }
}

fn needs(demand: &Demand) -> String {
    let totals = demand.totals();
    let gpus = Some(totals.gpus.into()).filter(|gpus| *gpus > 0);
    let nodes =
        counted(totals.nodes.into(), if demand.whole_nodes { "whole node" } else { "node" });
    let may_spread =
        demand.spreads || demand.tasks.is_some() || matches!(demand.gpus, Gpus::InAll(_));
    let more = if may_spread && demand.max_nodes > totals.nodes { " or more" } else { "" };
    let all_memory = if demand.memory == Memory::All { ", with all memory there" } else { "" };
    let amounts = match totals.memory_mib {
        0 => [Some(counted(totals.cpus.into(), "CPU")), gpus.map(|it| counted(it, "GPU"))]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" and "),
        mib => amounts(totals.cpus.into(), Mib(mib), gpus),
    };
    format!("It needs {amounts} on {nodes}{more}{all_memory}.")
}

fn amounts(cpus: u64, memory: Mib, gpus: Option<u64>) -> String {
    let (cpus, memory) = (counted(cpus, "CPU"), size::format(memory));
    match gpus {
        Some(gpus) => format!("{cpus}, {} and {memory} of memory", counted(gpus, "GPU")),
        None => format!("{cpus} and {memory} of memory"),
    }
}
