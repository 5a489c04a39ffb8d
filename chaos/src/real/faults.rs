//! The faults, and the loop that injects them. One such loop runs for the controllers, and one for the
//! agents.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use muster::local::{CONTROLLERS, LOGIN};
use nix::sys::signal::Signal;

use self::FaultLength::{Brief, UntilDown};
use super::lab::{NODE_TIMEOUT, NODES};
use super::timer::RunTimer;
use super::{FileDamage, LabCluster, NetworkCut, tool, until};

/// A fault's name, and the function that injects it, waits and undoes it.
type NamedFault = (&'static str, fn(&FaultInjector) -> Result<()>);

pub const ON_CONTROLLERS: &[NamedFault] = &[
    ("kill the leader", |injector| injector.kill(&[injector.leader], Brief)),
    ("kill a follower", |injector| injector.kill(&injector.followers()[..1], Brief)),
    ("kill two controllers", |injector| injector.kill(&injector.controllers(2), Brief)),
    ("kill all controllers", |injector| injector.kill(&CONTROLLERS, Brief)),
    ("freeze the leader", |injector| injector.freeze(&[injector.leader], Brief)),
    ("freeze any controllers", |injector| injector.freeze(&injector.some_controllers(), Brief)),
    ("cut off the leader", |injector| {
        let others = Vec::from_iter(LabCluster::daemons().filter(|name| *name != injector.leader));
        injector.part(injector.leader, &others, NetworkCut::Both, Brief)
    }),
    ("part controllers both ways", |injector| injector.part_controllers(NetworkCut::Both)),
    ("part controllers one way", |injector| {
        injector.part_controllers(injector.pick(&NetworkCut::ONE_WAY))
    }),
    ("part the leader, then kill another", |injector| {
        let partition =
            injector.lab.network.part(injector.leader, &injector.followers(), NetworkCut::Both)?;
        sleep(injector.brief());
        injector.kill(&injector.followers()[..1], Brief)?;
        partition.heal()
    }),
    ("fill one disk", |injector| injector.fill(&injector.controllers(1), false)),
    ("fill two or three disks", |injector| {
        injector.fill(&injector.controllers(injector.pick(&[2, 3])), false)
    }),
    ("restart on a full disk", |injector| injector.fill(&injector.some_controllers(), true)),
    ("damage a log, and repair it", |injector| injector.damage_log()),
    ("damage checkpoints or an index", |injector| injector.damage_derived()),
];

pub const ON_AGENTS: &[NamedFault] = &[
    ("kill an agent", |injector| injector.kill(&[injector.node], Brief)),
    ("freeze an agent", |injector| injector.freeze(&[injector.node], Brief)),
    ("part a node both ways", |injector| {
        injector.part(injector.node, &CONTROLLERS, NetworkCut::Both, Brief)
    }),
    ("part a node one way", |injector| {
        injector.part(injector.node, &CONTROLLERS, injector.pick(&BY_PACKET), Brief)
    }),
    ("kill the login agent", |injector| injector.kill(&[LOGIN], Brief)),
    ("freeze the login agent", |injector| injector.freeze(&[LOGIN], Brief)),
    ("part the login host", |injector| {
        injector.part(LOGIN, &injector.some_controllers(), NetworkCut::Both, Brief)
    }),
    ("kill an agent past its timeout", |injector| injector.kill(&[injector.node], UntilDown)),
    ("part a node past its timeout", |injector| {
        injector.part(
            injector.node,
            &CONTROLLERS,
            injector.pick(&[NetworkCut::Both, NetworkCut::PacketsOut]),
            UntilDown,
        )
    }),
];

/// The one-way cuts for a node. Controllers never call a node, so cuts by caller do not apply.
const BY_PACKET: [NetworkCut; 2] = [NetworkCut::PacketsIn, NetworkCut::PacketsOut];

/// How long a fault lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FaultLength {
    Brief,
    /// Until the node is marked down.
    UntilDown,
}

/// A period in which the leader was right to mark a node down.
pub struct NodeAbsence {
    pub node: &'static str,
    pub from: SystemTime,
    pub to: SystemTime,
}

#[derive(Default)]
pub struct FaultRecord {
    pub counts: BTreeMap<&'static str, u64>,
    pub absences: Vec<NodeAbsence>,
    /// One line for each fault, to help in debugging a failure.
    pub timeline: Vec<String>,
}

#[derive(Default)]
pub struct SharedFaultState {
    pub record: Mutex<FaultRecord>,
    /// Held during a fault on the controllers, and while a node's timeout must run out. Each new leader
    /// restarts that timeout.
    controllers: Mutex<()>,
}

pub struct FaultInjector<'a> {
    lab: &'a LabCluster,
    shared: &'a SharedFaultState,
    rng: RefCell<Rng>,
    leader: &'static str,
    /// The node for the current fault. Nodes take turns, so that brief faults do not add up to a
    /// timeout.
    node: &'static str,
}

impl<'a> FaultInjector<'a> {
    pub fn new(lab: &'a LabCluster, shared: &'a SharedFaultState, rng: Rng) -> Self {
        Self { lab, shared, rng: rng.into(), leader: CONTROLLERS[0], node: NODES[0] }
    }

    /// Injects all the faults in a random order, again and again. A fault on the controllers waits until
    /// they have recovered from the previous one.
    pub fn work(mut self, faults: &[NamedFault], timer: &RunTimer) -> Result<()> {
        let mut deck = Vec::new();
        for node in NODES.into_iter().cycle().take_while(|_| timer.is_running()) {
            if deck.is_empty() {
                deck.extend_from_slice(faults);
                self.rng.get_mut().shuffle(&mut deck);
            }
            let (name, inflict) = deck.pop().context("there are no faults")?;
            sleep(self.brief());
            self.node = node;
            let harms_controllers = ON_CONTROLLERS.iter().any(|(other, _)| *other == name);
            let _turn = harms_controllers.then(|| self.shared.controllers.lock().unwrap());
            if harms_controllers {
                self.leader = self.lab.whole().with_context(|| format!("before: {name}"))?.0;
            } else {
                sleep(self.brief());
            }
            self.note(name.to_owned());
            inflict(&self).with_context(|| format!("in: {name}"))?;
            *self.shared.record.lock().unwrap().counts.entry(name).or_default() += 1;
        }
        Ok(())
    }

    fn note(&self, what: String) {
        self.shared
            .record
            .lock()
            .unwrap()
            .timeline
            .push(format!("{} {what}\n", jiff::Timestamp::now()));
    }

    /// A random time that is usually longer than an election, and always much shorter than a node's
    /// timeout.
    fn brief(&self) -> Duration {
        Duration::from_millis(self.rng.borrow_mut().u64(..1500))
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.rng.borrow_mut().usize(..choices.len())]
    }

    fn controllers(&self, count: usize) -> Vec<&'static str> {
        let mut all = CONTROLLERS;
        self.rng.borrow_mut().shuffle(&mut all);
        all[..count].to_vec()
    }

    fn some_controllers(&self) -> Vec<&'static str> {
        self.controllers(self.pick(&[1, 2, 3]))
    }

    fn followers(&self) -> Vec<&'static str> {
        self.controllers(3).into_iter().filter(|name| *name != self.leader).collect()
    }

    fn kill(&self, daemons: &[&str], span: FaultLength) -> Result<()> {
        self.note(format!("  kill {daemons:?}"));
        daemons.iter().try_for_each(|daemon| self.lab.kill(daemon))?;
        self.hold(span)?;
        daemons.iter().try_for_each(|daemon| self.lab.start(daemon))
    }

    fn freeze(&self, daemons: &[&str], span: FaultLength) -> Result<()> {
        self.note(format!("  freeze {daemons:?}"));
        daemons.iter().try_for_each(|daemon| self.lab.signal(daemon, Signal::SIGSTOP))?;
        self.hold(span)?;
        daemons.iter().try_for_each(|daemon| self.lab.signal(daemon, Signal::SIGCONT))
    }

    fn part(&self, host: &str, others: &[&str], cut: NetworkCut, span: FaultLength) -> Result<()> {
        self.note(format!("  part {host} from {others:?}, {cut:?}"));
        let partition = self.lab.network.part(host, others, cut)?;
        self.hold(span)?;
        partition.heal()
    }

    /// Cuts one controller off from one of its peers, or from both.
    fn part_controllers(&self, cut: NetworkCut) -> Result<()> {
        let chosen = self.controllers(self.pick(&[2, 3]));
        self.part(chosen[0], &chosen[1..], cut, Brief)
    }

    fn fill(&self, controllers: &[&str], restart: bool) -> Result<()> {
        self.note(format!("  fill {controllers:?}"));
        controllers.iter().try_for_each(|name| self.lab.disks[name].fill())?;
        sleep(Duration::from_millis(500) + self.brief());
        if restart {
            self.kill(&controllers[..1], Brief)?;
            sleep(self.brief());
        }
        controllers.iter().try_for_each(|name| self.lab.disks[name].make_room())
    }

    fn damage(&self, choices: &[FileDamage]) -> Result<&'static str> {
        let victim = self.pick(&CONTROLLERS);
        let damage = self.pick(choices);
        self.note(format!("  {damage:?} on {victim}"));
        self.lab.kill(victim)?;
        damage.inflict(&self.lab.local.data(victim), &mut self.rng.borrow_mut())?;
        Ok(victim)
    }

    fn damage_log(&self) -> Result<()> {
        let victim = self.damage(&FileDamage::TO_THE_LOG)?;
        let said = self.lab.start_expecting_refusal(victim)?;
        ensure!(said.contains("muster repair"), "{victim} does not say what to do: {said}");
        self.lab.repair(victim)
    }

    fn damage_derived(&self) -> Result<()> {
        self.lab.start(self.damage(&FileDamage::TO_WHAT_IS_DERIVED)?)
    }

    fn hold(&self, span: FaultLength) -> Result<()> {
        let from = SystemTime::now();
        sleep(self.brief());
        if span == UntilDown {
            let _calm = self.shared.controllers.lock().unwrap();
            let line = format!("sinfo -hR -o %N -n {}", self.node);
            until("the node to be given up", || {
                sleep(NODE_TIMEOUT / 20);
                Ok((tool(&mut self.lab.command(0, &line))? == self.node).then_some(()))
            })?;
            let absence = NodeAbsence { node: self.node, from, to: SystemTime::now() };
            self.shared.record.lock().unwrap().absences.push(absence);
        }
        Ok(())
    }
}
