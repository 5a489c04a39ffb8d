//! Moves nodes from one phase of power to the next, as jobs, wishes and time call for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::node_power::{Phase, Wish};
use muster_proto::v1::{NodePower, Outage, PowerSaving, ProgramDue, ProgramKind};
use muster_slurm::power::{RESUME_RATE, SUSPEND_RATE, saving};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Time;

use super::changes::PowerChanges;
use super::kept_up::{self, NodeKnowledge};
use super::wishes::undrained;
use crate::decide::cluster::nodes::lose_jobs;
use crate::decide::outage::node_changed;
use crate::index::NodePosition;
use crate::state::State;

/// Of each kind of change, one tick makes at most this many, so that its events fit in a transaction.
const NODES_PER_TICK: usize = 1024;

/// What one leader knows of power saving beyond the log. Call [`tick`](Self::tick) at intervals.
///
/// No timeout counts for longer than this leader has led. So each node gets its whole timeout after a
/// failover, in which its program may not have run.
#[derive(Default)]
pub struct PowerManager {
    led_for: Duration,
    resumed: MinuteCount,
    suspended: MinuteCount,
}

/// When each node of the last minute was switched.
#[derive(Default)]
struct MinuteCount(VecDeque<Duration>);

impl MinuteCount {
    /// How many of `wanted` nodes the rate allows now. They are then counted.
    fn admit(&mut self, now: Duration, rate: u32, wanted: usize) -> usize {
        let passed = self.0.partition_point(|at| now - *at >= Duration::from_mins(1));
        self.0.drain(..passed);
        let room =
            if rate == 0 { usize::MAX } else { (rate as usize).saturating_sub(self.0.len()) };
        let admitted = wanted.min(room).min(NODES_PER_TICK);
        self.0.extend(std::iter::repeat_n(now, admitted));
        admitted
    }
}

/// What is due for a node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PowerStep {
    Resume,
    /// The node was asked to power down.
    Suspend,
    /// The node has been idle for its `SuspendTime`.
    SuspendIdle,
    FinishSuspending,
    FailResuming,
    Reboot,
    FailRebooting,
}

impl PowerManager {
    /// Lets `passed` go by, and returns the events for all that is then due.
    pub fn tick(
        &mut self,
        state: &State,
        known: &impl NodeKnowledge,
        passed: Duration,
    ) -> Vec<Kind> {
        self.led_for += passed;
        let defaults = PowerSaving::default();
        let settings = state.config().power.as_ref().unwrap_or(&defaults);
        let mut due = BTreeMap::<_, Vec<_>>::new();
        let check = |node| {
            if let Some(step) = self.step(state, node) {
                due.entry(step).or_default().push(node);
            }
        };
        // Only power saving moves a node that is on and has no wish.
        match saving(state.config()) {
            Some(_) => state.layout().nodes().map(|(node, _)| node).for_each(check),
            None => state.power().unsettled().for_each(check),
        }
        if let Some(idle) = due.remove(&PowerStep::SuspendIdle) {
            let mut idle = BTreeSet::from_iter(idle);
            kept_up::exclude(state, known, settings, &mut idle);
            due.entry(PowerStep::Suspend).or_default().extend(idle);
        }
        let mut round = PowerRound { state, settings, events: Vec::new(), programs: 0 };
        for (step, nodes) in due {
            let rate = |given: Option<u32>, default| given.unwrap_or(default);
            let count = match step {
                PowerStep::Resume => {
                    let rate = rate(settings.resume_rate, RESUME_RATE);
                    self.resumed.admit(self.led_for, rate, nodes.len())
                }
                PowerStep::Suspend => {
                    let rate = rate(settings.suspend_rate, SUSPEND_RATE);
                    self.suspended.admit(self.led_for, rate, nodes.len())
                }
                _ => nodes.len().min(NODES_PER_TICK),
            };
            round.take(step, &nodes[..count]);
        }
        round.events
    }

    fn step(&self, state: &State, node: NodePosition) -> Option<PowerStep> {
        let power = state.power().of(node);
        let times = state.layout().power_times(node);
        let since = Time(power.since_ms);
        let has_lasted = |limit: Duration| state.now().since(since).min(self.led_for) >= limit;
        let is_empty = state.usage(node).jobs().next().is_none();
        let saves_power = saving(state.config()).is_some();
        let is_stale = || {
            let idle = state.now().since(state.last_busy(node).max(since));
            let is_future =
                || state.outage(&state.layout().node(node).name).is_some_and(|it| it.future);
            times.idle.is_some_and(|limit| idle >= limit) && !is_future()
        };
        match (power.phase(), power.wish()) {
            (Phase::PoweringDown, _) => {
                has_lasted(times.suspend_timeout).then_some(PowerStep::FinishSuspending)
            }
            (Phase::Rebooting, _) => {
                has_lasted(times.resume_timeout).then_some(PowerStep::FailRebooting)
            }
            (Phase::PoweringUp, _) if has_lasted(times.resume_timeout) => {
                Some(PowerStep::FailResuming)
            }
            (Phase::PoweredDown, wish) if !is_empty || wish == Wish::PowerUp => {
                Some(PowerStep::Resume)
            }
            _ if !is_empty => None,
            (_, Wish::PowerDown | Wish::PowerDownAsap) if saves_power => Some(PowerStep::Suspend),
            (Phase::On, Wish::Reboot | Wish::RebootAsap) => Some(PowerStep::Reboot),
            (Phase::On, _) if saves_power && is_stale() => Some(PowerStep::SuspendIdle),
            _ => None,
        }
    }
}

/// The events of one tick. Each node takes at most one step in it.
struct PowerRound<'a> {
    state: &'a State,
    settings: &'a PowerSaving,
    events: Vec<Kind>,
    /// How many programs are due in `events`.
    programs: u64,
}

impl PowerRound<'_> {
    fn take(&mut self, step: PowerStep, nodes: &[NodePosition]) {
        let state = self.state;
        let names = Vec::from_iter(nodes.iter().map(|node| &*state.layout().node(*node).name));
        let mut changes = PowerChanges::default();
        for (node, name) in nodes.iter().zip(&names) {
            let before = state.power().of(*node);
            let outage = self.outage(step, name, &before);
            if outage.as_ref() != state.outage(name) {
                self.events.push(node_changed(name, outage));
            }
            changes.set(name, NodePower { since_ms: state.now().0, ..next_power(step, before) });
        }
        self.events.extend(changes.into_events());
        if step == PowerStep::FailResuming {
            let names = BTreeSet::from_iter(names.iter().copied());
            self.events.extend(lose_jobs(
                state,
                &names,
                &[],
                "did not power up within ResumeTimeout",
            ));
        }
        if let Some(kind) = self.program(step).filter(|_| !names.is_empty()) {
            let serial = state.programs().next_serial() + self.programs;
            let due = ProgramDue {
                kind: kind.into(),
                serial,
                nodes: hostlist::fold(names),
                attempt: None,
            };
            self.events.push(Kind::ProgramDue(due));
            self.programs += 1;
        }
    }

    /// The node's outage after the step.
    fn outage(&self, step: PowerStep, node: &str, power: &NodePower) -> Option<Outage> {
        let before = self.state.outage(node).cloned();
        let down = |reason: String| {
            let since_ms = self.state.now().0;
            let earlier = before.clone().unwrap_or_default();
            Some(Outage { down: true, silent: false, reason, since_ms, ..earlier })
        };
        match step {
            PowerStep::Suspend if self.settings.idles_on_suspend => None,
            PowerStep::Suspend if power.wish() == Wish::PowerDownAsap => undrained(before?),
            // `ResumeProgram` may have set the node down itself, with a better reason.
            PowerStep::FailResuming if !before.as_ref().is_some_and(|outage| outage.down) => {
                down("ResumeTimeout reached".into())
            }
            PowerStep::Reboot => down(format!("{} : reboot issued", power.reboot.as_ref()?.reason)),
            PowerStep::FailRebooting => {
                down(format!("{} : reboot timed out", before.as_ref()?.reason))
            }
            _ => before,
        }
    }

    fn program(&self, step: PowerStep) -> Option<ProgramKind> {
        match step {
            PowerStep::Resume => Some(ProgramKind::Resume),
            PowerStep::Suspend => Some(ProgramKind::Suspend),
            PowerStep::FailResuming if !self.settings.resume_fail_program.is_empty() => {
                Some(ProgramKind::ResumeFail)
            }
            PowerStep::Reboot if self.settings.reboots_from_controller => Some(ProgramKind::Reboot),
            _ => None,
        }
    }
}

/// A step fulfils the wish that it stands for, and keeps any other.
fn next_power(step: PowerStep, before: NodePower) -> NodePower {
    let (phase, keeps_wish) = match step {
        PowerStep::Resume => (Phase::PoweringUp, before.wish() != Wish::PowerUp),
        PowerStep::Suspend | PowerStep::SuspendIdle => (Phase::PoweringDown, false),
        PowerStep::FinishSuspending | PowerStep::FailResuming => (Phase::PoweredDown, true),
        PowerStep::Reboot => (Phase::Rebooting, false),
        PowerStep::FailRebooting => (Phase::On, false),
    };
    NodePower {
        phase: phase.into(),
        wish: if keeps_wish { before.wish } else { Wish::None.into() },
        reboot: before.reboot.filter(|_| phase == Phase::Rebooting),
        since_ms: before.since_ms,
    }
}
