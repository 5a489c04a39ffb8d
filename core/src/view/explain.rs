//! Explains in plain words why a job waits. The scheduler's own checks give the causes, and this
//! only adds the numbers.

use std::collections::BTreeSet;

use muster_proto::v1;
use muster_proto::v1::condition::Kind as Condition;
use muster_proto::v1::explanation::Jobs;
use muster_proto::v1::topology::Kind as TopologyKind;
use muster_proto::v1::{Explanation, Hold};
use muster_slurm::syntax::{array, counted, duration, hostlist, size};
use muster_slurm::units::{JobId, Mib, Time};

use super::builder::ViewBuilder;
use super::reason::PartitionBarrier;
use super::smaller;
use crate::facts::Job;
use crate::index::JobVariant;
use crate::index::{
    Arrangement, GpuDemand, GroupRank, Ineligibility, JobDemand, MemoryDemand, NodePosition,
    NodeSharing, Partition, PartitionObstacle, QueueGroup, ResourceAmounts, SizeLimits, candidates,
    is_open, place_now, reserved, switch_wait,
};
use crate::policy::limits::{LimitExcess, LimitSource};
use crate::policy::privacy::PrivacyFilter;
use crate::schedule::{BlockCause, BlockedPartition, PolicyVeto, blocked};

/// The most jobs that each list names.
const JOBS_NAMED: usize = 10;

const NEVER: &str = "It can never start as it stands.";

struct WaitExplainer<'a> {
    viewer: &'a ViewBuilder<'a>,
    privacy: &'a PrivacyFilter<'a>,
    job: &'a Job,
    /// Whether the queue and the running jobs are searched for the jobs that this job waits for.
    searches: bool,
    causes: Vec<String>,
    is_barred: bool,
    ahead: Vec<JobId>,
    in_the_way: BTreeSet<JobId>,
}

impl ViewBuilder<'_> {
    /// Explains a pending job in full. The soft state should have a fresh forecast of the job.
    pub fn explain(&self, job: &Job, privacy: &PrivacyFilter) -> Explanation {
        let explainer = self.find_causes(job, privacy, true);
        let is_in_line = self.state.eligibility(job).is_ok();
        let alternatives = if is_in_line { smaller::alternatives(self, job) } else { Vec::new() };
        let ahead = explainer.list(&explainer.ahead);
        let in_the_way = explainer.list(&explainer.in_the_way);
        Explanation {
            causes: explainer.causes,
            ahead,
            in_the_way,
            alternatives,
            is_barred: explainer.is_barred,
        }
    }

    /// Gives only the causes, which is cheap enough to do for each job of a list.
    pub fn explain_briefly(&self, job: &Job, privacy: &PrivacyFilter) -> String {
        self.find_causes(job, privacy, false).causes.join(" ")
    }

    fn find_causes<'a>(
        &'a self,
        job: &'a Job,
        privacy: &'a PrivacyFilter,
        searches: bool,
    ) -> WaitExplainer<'a> {
        let mut explainer = WaitExplainer {
            viewer: self,
            privacy,
            job,
            searches,
            causes: Vec::new(),
            is_barred: false,
            ahead: Vec::new(),
            in_the_way: BTreeSet::new(),
        };
        explainer.expedited();
        let blocked = blocked(self.state, job.uid(), &job.spec);
        let is_never_satisfied = blocked.is_some();
        blocked.into_iter().for_each(|blocked| explainer.never(&blocked));
        match self.state.eligibility(job) {
            Err(wait) => explainer.out_of_line(wait),
            Ok(_) if is_never_satisfied => {}
            Ok(ready) => {
                let layout = self.state.layout();
                let partitions =
                    job.partitions().iter().filter_map(|name| layout.find_partition(name));
                explainer.is_barred = true;
                partitions.for_each(|partition| explainer.in_line(partition, ready.since));
            }
        }
        let ids = job.component_ids().filter(|id| *id != job.id()).map(|id| id.to_string());
        if let others @ [_, ..] = &Vec::from_iter(ids)[..] {
            let others = others.join(", ");
            explainer
                .causes
                .push(format!("It starts only together with its other components: {others}."));
        }
        explainer
    }
}

impl WaitExplainer<'_> {
    fn expedited(&mut self) {
        let Some(expedited) = self.viewer.state.expedited().get(self.job.id()) else { return };
        self.causes.push("It lost a node, and is first in line (--requeue=expedite).".into());
        if !expedited.kept_nodes.is_empty() {
            let nodes = hostlist::fold(expedited.kept_nodes.iter());
            let left = self.until(expedited.kept_until);
            self.causes.push(format!("It keeps {nodes} from other jobs for {left} more."));
        }
    }

    fn never(&mut self, blocked: &[BlockedPartition]) {
        self.is_barred = true;
        self.causes.push(NEVER.into());
        for BlockedPartition { partition, demand, blocker } in blocked {
            let cause = match *blocker {
                BlockCause::Obstacle(obstacle) => self.obstacle(obstacle, partition, demand),
                BlockCause::Veto(veto) => self.veto(veto, partition),
            };
            self.causes.push(cause);
        }
        // No job's end would help.
        self.in_the_way.clear();
    }

    fn out_of_line(&mut self, wait: Ineligibility) {
        let state = self.viewer.state;
        let job = self.job;
        let reservation = &job.spec.reservation;
        self.causes.push(match wait {
            Ineligibility::Held => {
                format!("{} `scontrol release {}` lets it go.", held(job.hold), job.id())
            }
            Ineligibility::Dependency(_) => return self.dependencies(),
            Ineligibility::Begin(time) => {
                format!("It was told to begin {} from now.", self.until(time))
            }
            Ineligibility::Reservation(time) => {
                format!("Its reservation {reservation} begins {} from now.", self.until(time))
            }
            Ineligibility::NoReservation => {
                format!("{NEVER} Its reservation {reservation} is gone, or no longer admits it.")
            }
            Ineligibility::Throttle => {
                let parts =
                    state.array_parts().parts(job.submitted_id()).filter_map(|id| state.job(id));
                self.in_the_way.extend(parts.filter(|it| !it.is_pending()).map(|it| it.id()));
                let most = state.array(job.submitted_id()).map_or(0, |array| array.throttle);
                let running =
                    counted(state.array_parts().running(job.submitted_id()).into(), "task");
                format!("Its array has {running} running, and may have {most} at once.")
            }
        });
    }

    fn dependencies(&mut self) {
        let state = self.viewer.state;
        let job = self.job;
        if state.is_never_satisfied(job) {
            self.causes.push(format!(
                "Its dependency can never be met. Cancel it, or clear that with `scontrol update JobId={} Dependency=`.",
                job.id()
            ));
        } else if job.dependency.as_ref().is_some_and(|it| it.any) {
            self.causes.push("Any one of these will do.".into());
        }
        let mut unmet = self.privacy.unmet(job);
        unmet.sort_by_key(|(_, has_failed)| !has_failed);
        for (condition, has_failed) in unmet.iter().take(JOBS_NAMED) {
            let impossible = if *has_failed { ", and that can no longer happen" } else { "" };
            self.causes.push(format!("It waits for {}{impossible}.", awaited(condition)));
        }
        if let Some(more @ 1..) = unmet.len().checked_sub(JOBS_NAMED) {
            self.causes.push(format!("It also waits for {}.", counted(more as u64, "other job")));
        }
        for (condition, _) in unmet {
            let submitted_id = match condition.kind() {
                Condition::Singleton => state.first_with_name(job).unwrap_or_default(),
                _ => JobId(condition.job),
            };
            let parts = state.array_parts().parts(submitted_id).chain([submitted_id]);
            self.in_the_way.extend(parts.filter(|id| state.job(*id).is_some()));
        }
    }

    fn in_line(&mut self, partition: &Partition, since: Time) {
        let state = self.viewer.state;
        let job = self.job;
        let name = &partition.config.name;
        let demand = JobDemand::new(&job.spec, &partition.config, state).of_job(state, job);
        let barrier = self.viewer.reasons.barred(job, &demand, partition);
        self.is_barred &= matches!(
            barrier,
            Some(PartitionBarrier::Closed(_) | PartitionBarrier::Veto(_))
        ) || matches!(barrier, Some(PartitionBarrier::Obstacle(it)) if it != PartitionObstacle::Licenses);
        let avoided = crate::index::avoided_nodes(&demand, partition, state);
        if barrier.is_none() && !avoided.is_empty() {
            let nodes = hostlist::fold(avoided.iter().map(|node| &state.layout().node(*node).name));
            self.causes
                .push(format!("As a wide job it keeps off {nodes}, where jobs fail too often."));
        }
        let cause = match barrier {
            None if self.searches => return self.compete(partition, &demand, since),
            None => format!("{} It waits for its turn in the partition {name}.", needs(&demand)),
            Some(PartitionBarrier::Closed(state)) => {
                format!("The partition {name} is {}.", state.as_str_name())
            }
            Some(PartitionBarrier::Obstacle(obstacle)) => {
                self.obstacle(obstacle, partition, &demand)
            }
            Some(PartitionBarrier::Veto(veto)) => self.veto(veto, partition),
            Some(PartitionBarrier::Reserved(by)) => {
                match by.filter(|it| self.privacy.reservations().contains(it)) {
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
            Some(PartitionBarrier::Kept(nodes, until)) => format!(
                "It needs nodes that are kept for a job that lost a node, for at most {} more: {nodes}.",
                self.until(until)
            ),
            Some(PartitionBarrier::Unavailable(required)) => {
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

    fn veto(&mut self, veto: PolicyVeto, partition: &Partition) -> String {
        let name = &partition.config.name;
        match veto {
            PolicyVeto::Limit(excess) => self.limit(excess),
            PolicyVeto::Bar(bar) => {
                format!("The partition {name} {}.", bar.describe(&self.job.spec))
            }
            PolicyVeto::Deadline => {
                format!("Its time limit in the partition {name} would end after its deadline.")
            }
        }
    }

    fn obstacle(
        &mut self,
        obstacle: PartitionObstacle,
        partition: &Partition,
        demand: &JobDemand,
    ) -> String {
        let state = self.viewer.state;
        let name = &partition.config.name;
        match obstacle {
            PartitionObstacle::TimeLimit => {
                let [asked, most] = [demand.time_limit, demand.limits.max_time].map(|limit| {
                    limit
                        .duration()
                        .map_or("unlimited time".into(), |it| duration::compact(it.as_secs()))
                });
                format!("It asks for {asked}, and the partition {name} allows {most}.")
            }
            PartitionObstacle::NodeLimit => {
                let SizeLimits { min_nodes: fewest, max_nodes: most, .. } = demand.limits;
                let most = most.min(partition.nodes.len() as u32);
                let asked = counted(demand.min_nodes.into(), "node");
                format!("It asks for {asked}, and the partition {name} allows {fewest} to {most}.")
            }
            PartitionObstacle::Size => {
                let room = |node| {
                    let all = state.layout().capacity(node).clone();
                    ResourceAmounts {
                        cpus: all.cpus.min(demand.max_cpus_per_node.unwrap_or(u32::MAX)),
                        ..all
                    }
                };
                let has = self.room(&partition.nodes, room);
                format!(
                    "{} The partition {name} could not give that even if idle: it has {has}.",
                    needs(demand)
                )
            }
            PartitionObstacle::Licenses => {
                let asks = |job: &Job| {
                    job.spec.licenses.iter().any(|license| {
                        self.job.spec.licenses.iter().any(|own| own.name == license.name)
                    })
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

    fn limit(&mut self, LimitExcess { rule, own, others }: LimitExcess) -> String {
        let state = self.viewer.state;
        let whose = match rule.source {
            LimitSource::Qos(qos) => format!("the QOS {}", qos.name),
            LimitSource::Association(it) if it.user.is_empty() => {
                format!("the account {}", it.account)
            }
            LimitSource::Association(it) => format!("{} in the account {}", it.user, it.account),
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

    /// Explains a job that waits only for running jobs and for the jobs ahead of it.
    fn compete(&mut self, partition: &Partition, demand: &JobDemand, since: Time) {
        let viewer = self.viewer;
        let name = &partition.config.name;
        let state = viewer.state;
        let span = reserved::span(viewer.state, demand, viewer.now);
        let open = |node| viewer.reasons.in_service(node) && is_open(state, demand, node, &span);
        let nodes =
            Vec::from_iter(candidates(demand, partition, state).into_iter().filter(|it| open(*it)));
        let ahead = self.ahead_in(partition, since);
        let sharing = NodeSharing::new(self.job, Some(partition));
        let room = |node| sharing.room(state, 0, node);
        let fits = |demand: &JobDemand| {
            place_now(demand, partition, state, |node| open(node).then(|| room(node))?).is_some()
        };
        let switch_wait = switch_wait(state, self.job, since);
        let leaves = switch_wait.map(|(leaves, _)| leaves);
        let arranged = |arrangement| JobDemand { arrangement, ..demand.clone() };
        let fits_anywhere = fits(&arranged(Arrangement::default()));
        let wanted = Arrangement { leaves, ..demand.arrangement };
        let fits = fits_anywhere && (wanted == Arrangement::default() || fits(&arranged(wanted)));
        self.causes.push(match (fits, ahead.len()) {
            (true, 0) if crate::schedule::waiting_partitions(state).contains(&partition.index) => {
                format!("The partition {name} has room for it, but waits while a job is completing (CompleteWait).")
            }
            (true, 0) => format!("The partition {name} has room for it, and it is next."),
            (true, _) => format!(
                "The partition {name} has room for it, but keeps that for the jobs ahead of it."
            ),
            (false, _) if fits_anywhere => {
                let wanted = self.arrangement(demand.arrangement, switch_wait);
                format!("The partition {name} has enough free nodes, but it waits for {wanted}.")
            }
            (false, _) => {
                let free = self.room(&nodes, |node| room(node).unwrap_or_default());
                format!("{} Free in the partition {name} are {free}.", needs(demand))
            }
        });
        if !fits {
            self.neighbours(partition, sharing, &nodes);
        }
        if self.ahead.is_empty() {
            self.ahead = ahead;
        }
        // With a forecast, name only the jobs that have to end on the forecast nodes.
        let forecast = viewer.soft_state.forecasts.get(&self.job.id());
        let names = match forecast {
            Some(forecast) => hostlist::expand(&forecast.nodes).unwrap_or_default(),
            None => nodes.iter().map(|node| state.layout().node(*node).name.clone()).collect(),
        };
        let start = forecast.map_or(Time::FOR_EVER, |forecast| Time(forecast.start_ms));
        let running = names.iter().flat_map(|name| state.jobs_on(name));
        let ending =
            running.filter(|job| job.expiry(viewer.now).is_some_and(|expiry| expiry <= start));
        self.in_the_way.extend(ending.map(|job| job.id()));
    }

    fn arrangement(&self, wanted: Arrangement, switch_wait: Option<(u32, Time)>) -> String {
        match (wanted.network, wanted.segment, switch_wait) {
            _ if wanted.contiguous => "nodes that follow each other (--contiguous)".into(),
            (TopologyKind::Block, Some(size), _) => {
                format!("segments of {} that each lie in a block", counted(size.into(), "node"))
            }
            (TopologyKind::Block, None, _) => "a block, or as few blocks as its size allows".into(),
            (_, _, Some((leaves, until))) => {
                format!("nodes under {leaves} of the leaf switches, for {} more", self.until(until))
            }
            _ => "nodes under a common switch".into(),
        }
    }

    /// Explains why the job may not use the idle resources on some of `nodes`.
    fn neighbours(&mut self, partition: &Partition, sharing: NodeSharing, nodes: &[NodePosition]) {
        let state = self.viewer.state;
        let kept = nodes.iter().filter(|node| sharing.is_kept_off(state, **node));
        let kept = hostlist::fold(kept.map(|node| &state.layout().node(*node).name));
        match sharing.excludes_others {
            _ if kept.is_empty() => {}
            true => self.causes.push(format!(
                "It shares no node with another user, and others have jobs on {kept}."
            )),
            false => self.causes.push(format!("Other users have {kept} to themselves.")),
        }
        self.causes.extend(partition.config.max_cpus_per_node.map(|most| {
            let name = &partition.config.name;
            let most = counted(most.into(), "CPU");
            format!("The jobs of {name} may have {most} of a node together (MaxCPUsPerNode).")
        }));
    }

    fn ahead_in(&self, partition: &Partition, since: Time) -> Vec<JobId> {
        let state = self.viewer.state;
        let priorities = Some(&self.viewer.reasons.cache.priorities);
        let group = QueueGroup::new(state, self.job, partition, JobVariant::default());
        let own = GroupRank::new(state, self.job, since).turn(state, priorities, partition, &group);
        let mut ahead = BTreeSet::new();
        for (group, ranks) in state.queue(partition).groups() {
            let turns =
                ranks.iter().filter_map(|rank| rank.turn(state, priorities, partition, group));
            let mut turns = turns.take_while(|turn| Some(*turn) < own).peekable();
            let first = turns.peek().and_then(|turn| state.job(turn.rank.job));
            if first.is_some_and(|front| {
                self.viewer.reasons.barred(front, &group.demand, partition).is_none()
            }) {
                ahead.extend(turns);
            }
        }
        ahead.into_iter().map(|turn| turn.rank.job).collect()
    }

    /// Describes the total resources of some nodes, and the most of each resource on any one node.
    fn room(
        &self,
        nodes: &[NodePosition],
        room: impl Fn(NodePosition) -> ResourceAmounts,
    ) -> String {
        let mut all = [0; 3];
        let mut most = [0; 3];
        for node in nodes {
            let room = room(*node);
            let groups = self.viewer.state.layout().node(*node).gpus.len();
            let own = [room.cpus.into(), room.memory.0, (0..groups).map(|it| room.count(it)).sum()];
            all = std::array::from_fn(|unit| all[unit] + own[unit]);
            most = std::array::from_fn(|unit| most[unit].max(own[unit]));
        }
        let wants_gpus = self.job.spec.resources.as_ref().is_some_and(|it| it.gpus.is_some());
        let [all, most] = [all, most]
            .map(|totals| amounts(totals[0], Mib(totals[1]), wants_gpus.then_some(totals[2])));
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
        let seen = jobs.iter().filter(|job| self.privacy.sees_job(job)).take(JOBS_NAMED);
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

fn needs(demand: &JobDemand) -> String {
    let totals = demand.totals();
    let gpus = Some(totals.gpus.into()).filter(|gpus| *gpus > 0);
    let nodes =
        counted(totals.nodes.into(), if demand.whole_nodes { "whole node" } else { "node" });
    let may_spread =
        demand.spreads || demand.tasks.is_some() || matches!(demand.gpus, GpuDemand::InAll(_));
    let more = if may_spread && demand.max_nodes > totals.nodes { " or more" } else { "" };
    let all_memory =
        if demand.memory == MemoryDemand::All { ", with all memory there" } else { "" };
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
    let cpus = counted(cpus, "CPU");
    let memory = size::format(memory);
    match gpus {
        Some(gpus) => format!("{cpus}, {} and {memory} of memory", counted(gpus, "GPU")),
        None => format!("{cpus} and {memory} of memory"),
    }
}
