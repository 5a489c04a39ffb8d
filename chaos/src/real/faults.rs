//! The faults, and the two loops that inflict them at once: one on the controllers, one on the agents.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use muster::local::{CONTROLLERS, LOGIN};
use rustix::process::Signal;

use self::Span::{Brief, UntilDown};
use super::lab::{NODE_TIMEOUT, NODES};
use super::run::Clock;
use super::{Cut, Damage, Lab, tool, until};

/// A fault's name, and what inflicts it, holds it a while and undoes it.
type Fault = (&'static str, fn(&Saboteur) -> Result<()>);

pub const ON_CONTROLLERS: &[Fault] = &[
    ("kill the leader", |it| it.kill(&[it.leader], Brief)),
    ("kill a follower", |it| it.kill(&it.followers()[..1], Brief)),
    ("kill two controllers", |it| it.kill(&it.controllers(2), Brief)),
    ("kill all controllers", |it| it.kill(&CONTROLLERS, Brief)),
    ("freeze the leader", |it| it.freeze(&[it.leader], Brief)),
    ("freeze any controllers", |it| it.freeze(&it.some_controllers(), Brief)),
    ("cut off the leader", |it| {
        let others = Vec::from_iter(Lab::daemons().filter(|name| *name != it.leader));
        it.part(it.leader, &others, Cut::Both, Brief)
    }),
    ("part controllers both ways", |it| it.part_controllers(Cut::Both)),
    ("part controllers one way", |it| it.part_controllers(it.pick(&Cut::ONE_WAY))),
    ("part the leader, then kill another", |it| {
        let partition = it.lab.network.part(it.leader, &it.followers(), Cut::Both)?;
        sleep(it.brief());
        it.kill(&it.followers()[..1], Brief)?;
        partition.heal()
    }),
    ("fill one disk", |it| it.fill(&it.controllers(1), false)),
    ("fill two or three disks", |it| it.fill(&it.controllers(it.pick(&[2, 3])), false)),
    ("restart on a full disk", |it| it.fill(&it.some_controllers(), true)),
    ("damage a log, and repair it", |it| it.damage_log()),
    ("damage checkpoints or an index", |it| it.damage_derived()),
];

pub const ON_AGENTS: &[Fault] = &[
    ("kill an agent", |it| it.kill(&[it.node], Brief)),
    ("freeze an agent", |it| it.freeze(&[it.node], Brief)),
    ("part a node both ways", |it| it.part(it.node, &CONTROLLERS, Cut::Both, Brief)),
    ("part a node one way", |it| it.part(it.node, &CONTROLLERS, it.pick(&BY_PACKET), Brief)),
    ("kill the login agent", |it| it.kill(&[LOGIN], Brief)),
    ("freeze the login agent", |it| it.freeze(&[LOGIN], Brief)),
    ("part the login host", |it| it.part(LOGIN, &it.some_controllers(), Cut::Both, Brief)),
    ("kill an agent past its timeout", |it| it.kill(&[it.node], UntilDown)),
    ("part a node past its timeout", |it| {
        it.part(it.node, &CONTROLLERS, it.pick(&[Cut::Both, Cut::PacketsOut]), UntilDown)
    }),
];

/// Nobody calls a node.
const BY_PACKET: [Cut; 2] = [Cut::PacketsIn, Cut::PacketsOut];

/// How long a fault lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Span {
    Brief,
    /// Until the cluster has given the node up.
    UntilDown,
}

/// A time in which a node had good cause to be given up.
pub struct Absence {
    pub node: &'static str,
    pub from: SystemTime,
    pub to: SystemTime,
}

#[derive(Default)]
pub struct Record {
    pub counts: BTreeMap<&'static str, u64>,
    pub absences: Vec<Absence>,
    /// One line a fault, for whoever looks into a failure.
    pub timeline: Vec<String>,
}

#[derive(Default)]
pub struct Shared {
    pub record: Mutex<Record>,
    /// Held to harm the controllers, or to have them left alone: each new leader restarts a node's timeout.
    controllers: Mutex<()>,
}

pub struct Saboteur<'a> {
    lab: &'a Lab,
    shared: &'a Shared,
    rng: RefCell<Rng>,
    leader: &'static str,
    /// Whose turn it is. Nodes take turns, so that brief faults do not add up to a timeout.
    node: &'static str,
}

impl<'a> Saboteur<'a> {
    pub fn new(lab: &'a Lab, shared: &'a Shared, rng: Rng) -> Self {
        Self { lab, shared, rng: rng.into(), leader: CONTROLLERS[0], node: NODES[0] }
    }

    /// Goes through the faults in a new order each time, so that every one has its turn. Each waits until
    /// the controllers have recovered from their last.
    pub fn work(mut self, faults: &[Fault], clock: &Clock) -> Result<()> {
        let mut deck = Vec::new();
        for node in NODES.into_iter().cycle().take_while(|_| clock.is_running()) {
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

    /// Mostly longer than an election, and always much shorter than a node's timeout.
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

    fn kill(&self, daemons: &[&str], span: Span) -> Result<()> {
        self.note(format!("  kill {daemons:?}"));
        daemons.iter().try_for_each(|daemon| self.lab.kill(daemon))?;
        self.hold(span)?;
        daemons.iter().try_for_each(|daemon| self.lab.start(daemon))
    }

    fn freeze(&self, daemons: &[&str], span: Span) -> Result<()> {
        self.note(format!("  freeze {daemons:?}"));
        daemons.iter().try_for_each(|daemon| self.lab.signal(daemon, Signal::STOP))?;
        self.hold(span)?;
        daemons.iter().try_for_each(|daemon| self.lab.signal(daemon, Signal::CONT))
    }

    fn part(&self, host: &str, others: &[&str], cut: Cut, span: Span) -> Result<()> {
        self.note(format!("  part {host} from {others:?}, {cut:?}"));
        let partition = self.lab.network.part(host, others, cut)?;
        self.hold(span)?;
        partition.heal()
    }

    /// One from one other, or from both.
    fn part_controllers(&self, cut: Cut) -> Result<()> {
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

    fn damage(&self, choices: &[Damage]) -> Result<&'static str> {
        let (victim, damage) = (self.pick(&CONTROLLERS), self.pick(choices));
        self.note(format!("  {damage:?} on {victim}"));
        self.lab.kill(victim)?;
        damage.inflict(&self.lab.site.data(victim), &mut self.rng.borrow_mut())?;
        Ok(victim)
    }

    fn damage_log(&self) -> Result<()> {
        let victim = self.damage(&Damage::TO_THE_LOG)?;
        let said = self.lab.start_in_vain(victim)?;
        ensure!(said.contains("muster repair"), "{victim} does not say what to do: {said}");
        self.lab.repair(victim)
    }

    fn damage_derived(&self) -> Result<()> {
        self.lab.start(self.damage(&Damage::TO_WHAT_IS_DERIVED)?)
    }

    fn hold(&self, span: Span) -> Result<()> {
        let from = SystemTime::now();
        sleep(self.brief());
        if span == UntilDown {
            let _calm = self.shared.controllers.lock().unwrap();
            let line = format!("sinfo -hR -o %N -n {}", self.node);
            until("the node to be given up", || {
                sleep(NODE_TIMEOUT / 20);
                Ok((tool(&mut self.lab.command(0, &line))? == self.node).then_some(()))
            })?;
            let absence = Absence { node: self.node, from, to: SystemTime::now() };
            self.shared.record.lock().unwrap().absences.push(absence);
        }
        Ok(())
    }
}
