//! The commands that wait for the leader's loop. The user whose commands have cost least goes next,
//! so a cheap command waits for at most one costly command of each other user.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use muster_slurm::cost::Cost;
use muster_slurm::units::Uid;

/// The cost that is added for every command, whatever it does.
const LEAST: Cost = Cost(500);
/// How many idle users' totals are kept.
const IDLE_USERS: usize = 1024;

pub struct CommandInbox<T> {
    waiting: BTreeMap<Uid, VecDeque<T>>,
    /// The users with waiting commands, ordered by the total cost of their commands so far.
    order: BTreeSet<(Cost, Uid)>,
    idle: BTreeMap<Uid, Cost>,
    /// The total that the last user to be served had before that command. No arriving user starts
    /// below it.
    floor: Cost,
}

impl<T> CommandInbox<T> {
    pub fn new() -> Self {
        Self {
            waiting: BTreeMap::new(),
            order: BTreeSet::new(),
            idle: BTreeMap::new(),
            floor: Cost::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn push(&mut self, user: Uid, command: T) {
        let own = self.waiting.entry(user).or_default();
        if own.is_empty() {
            self.order.insert((self.idle.remove(&user).unwrap_or_default().max(self.floor), user));
        }
        own.push_back(command);
    }

    /// Takes the next command. Call [`charge`](Self::charge) for it before any other method.
    pub fn pop(&mut self) -> Option<(Uid, T)> {
        let (total, user) = self.order.pop_first()?;
        self.floor = total;
        Some((user, self.waiting.get_mut(&user)?.pop_front()?))
    }

    pub fn charge(&mut self, user: Uid, cost: Cost) {
        debug_assert!(self.order.iter().all(|(_, waiting)| *waiting != user), "`pop` comes first");
        let total = self.floor + LEAST + cost;
        if self.waiting.get(&user).is_some_and(|own| !own.is_empty()) {
            self.order.insert((total, user));
            return;
        }
        self.waiting.remove(&user);
        if self.idle.len() == IDLE_USERS {
            self.idle.clear();
        }
        self.idle.insert(user, total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cheap_commands_go_before_a_second_costly_one_and_none_starves() {
        let mut inbox = CommandInbox::new();
        (0..3).for_each(|_| inbox.push(Uid(1), Cost(LEAST.0 * 3)));
        (0..6).for_each(|_| inbox.push(Uid(2), Cost(0)));
        let served = std::iter::from_fn(|| {
            let (user, cost) = inbox.pop()?;
            inbox.charge(user, cost);
            Some(user.0)
        });
        assert_eq!(Vec::from_iter(served), [1, 2, 2, 2, 2, 1, 2, 2, 1]);
    }
}
