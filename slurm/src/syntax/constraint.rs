//! The value of `--constraint`. `&` and `|` bind alike, from the left, as in Slurm; parentheses group.

use super::{Expected, number};
use crate::limits::NAME_BYTES;

const FORMS: Expected =
    Expected("features joined by & or |, such as a&b, (a|b)&c, [a|b] or [a*2&b*4]");
const DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constraint {
    /// What every node must have.
    pub each: Option<Test>,
    /// From `[a|b]`: one of these must hold of all the nodes.
    pub alike: Vec<Test>,
    /// From `a*2`: at least so many of the nodes must pass each.
    pub counts: Vec<(Test, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    Has(String),
    Both(Box<[Test; 2]>),
    Either(Box<[Test; 2]>),
}

impl Test {
    pub fn passes(&self, features: &[String]) -> bool {
        match self {
            Self::Has(feature) => features.contains(feature),
            Self::Both(tests) => tests.iter().all(|test| test.passes(features)),
            Self::Either(tests) => tests.iter().any(|test| test.passes(features)),
        }
    }

    fn join(left: Option<Self>, joint: Joint, right: Self) -> Self {
        match (left, joint) {
            (None, _) => right,
            (Some(left), Joint::And) => Self::Both(Box::new([left, right])),
            (Some(left), Joint::Or) => Self::Either(Box::new([left, right])),
        }
    }
}

/// Every feature that the text names.
pub fn features(text: &str) -> impl Iterator<Item = &str> {
    let operands = text.split(['&', '|', ',', '(', ')', '[', ']']);
    operands.filter_map(|operand| operand.split('*').next()).filter(|name| !name.is_empty())
}

pub fn parse(text: &str) -> Result<Constraint, Expected> {
    if text.len() > NAME_BYTES {
        return Err(Expected("at most 1024 bytes"));
    }
    let mut reader = Reader(text);
    let constraint = if text.is_empty() { Some(Constraint::default()) } else { reader.whole() };
    constraint.filter(|_| reader.0.is_empty()).ok_or(FORMS)
}

#[derive(Clone, Copy, PartialEq)]
enum Joint {
    And,
    Or,
}

struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn whole(&mut self) -> Option<Constraint> {
        let (mut constraint, mut joint, mut has_or) = (Constraint::default(), Joint::And, false);
        loop {
            if self.eat('[') {
                self.bracket(&mut constraint)?;
            } else {
                match (self.operand(0)?, self.count()?) {
                    (test, 0) => {
                        constraint.each = Some(Test::join(constraint.each.take(), joint, test))
                    }
                    counted => constraint.counts.push(counted),
                }
            }
            let Some(next) = self.joint() else { break };
            (joint, has_or) = (next, has_or || next == Joint::Or);
        }
        // Brackets and counts say something of the job, so they cannot be one of a node's alternatives.
        (!has_or || constraint.alike.is_empty() && constraint.counts.is_empty())
            .then_some(constraint)
    }

    fn bracket(&mut self, constraint: &mut Constraint) -> Option<()> {
        let (mut operands, mut joints) = (vec![(self.operand(0)?, self.count()?)], Vec::new());
        while let Some(joint) = self.joint() {
            joints.push(joint);
            operands.push((self.operand(0)?, self.count()?));
        }
        self.eat(']').then_some(())?;
        if !joints.contains(&Joint::Or) {
            constraint
                .counts
                .extend(operands.into_iter().map(|(test, count)| (test, count.max(1))));
            return Some(());
        }
        let is_plain =
            !joints.contains(&Joint::And) && operands.iter().all(|(_, count)| *count == 0);
        (is_plain && constraint.alike.is_empty())
            .then(|| constraint.alike.extend(operands.into_iter().map(|(test, _)| test)))
    }

    fn operand(&mut self, depth: usize) -> Option<Test> {
        if !self.eat('(') {
            return Some(self.word())
                .filter(|name| !name.is_empty())
                .map(|name| Test::Has(name.into()));
        }
        (depth < DEPTH).then_some(())?;
        let mut test = self.operand(depth + 1)?;
        while let Some(joint) = self.joint() {
            test = Test::join(Some(test), joint, self.operand(depth + 1)?);
        }
        self.eat(')').then_some(test)
    }

    /// 0 if there is none.
    fn count(&mut self) -> Option<u32> {
        if self.eat('*') { number(self.word()).filter(|count| *count > 0) } else { Some(0) }
    }

    fn joint(&mut self) -> Option<Joint> {
        let and = self.eat('&') || self.eat(',');
        and.then_some(Joint::And).or_else(|| self.eat('|').then_some(Joint::Or))
    }

    fn word(&mut self) -> &str {
        let end = self.0.find(['&', '|', ',', '(', ')', '[', ']', '*']).unwrap_or(self.0.len());
        let word;
        (word, self.0) = self.0.split_at(end);
        word
    }

    fn eat(&mut self, symbol: char) -> bool {
        self.0.strip_prefix(symbol).map(|rest| self.0 = rest).is_some()
    }
}
