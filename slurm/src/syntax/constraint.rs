//! Parses `--constraint`. As in Slurm, `&` and `|` have equal precedence and bind from the left,
//! and parentheses group.

use super::{ExpectedSyntax, number};
use crate::limits::NAME_BYTES;

const FORMS: ExpectedSyntax =
    ExpectedSyntax("features joined by & or |, such as a&b, (a|b)&c, [a|b] or [a*2&b*4]");
const DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constraint {
    /// What every node must have.
    pub each: Option<FeatureTest>,
    /// From `[a|b]`: all nodes must pass the same one of these tests.
    pub alike: Vec<FeatureTest>,
    /// From `a*2`: at least this many of the nodes must pass the test.
    pub counts: Vec<(FeatureTest, u32)>,
}

/// A condition on the features of one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FeatureTest {
    Has(String),
    Both(Box<[FeatureTest; 2]>),
    Either(Box<[FeatureTest; 2]>),
}

impl FeatureTest {
    pub fn passes(&self, features: &[String]) -> bool {
        match self {
            Self::Has(feature) => features.contains(feature),
            Self::Both(tests) => tests.iter().all(|test| test.passes(features)),
            Self::Either(tests) => tests.iter().any(|test| test.passes(features)),
        }
    }

    fn join(left: Option<Self>, operator: FeatureOperator, right: Self) -> Self {
        match (left, operator) {
            (None, _) => right,
            (Some(left), FeatureOperator::And) => Self::Both(Box::new([left, right])),
            (Some(left), FeatureOperator::Or) => Self::Either(Box::new([left, right])),
        }
    }
}

/// Every feature that the text names.
pub fn features(text: &str) -> impl Iterator<Item = &str> {
    let operands = text.split(['&', '|', ',', '(', ')', '[', ']']);
    operands.filter_map(|operand| operand.split('*').next()).filter(|name| !name.is_empty())
}

pub fn parse(text: &str) -> Result<Constraint, ExpectedSyntax> {
    if text.len() > NAME_BYTES {
        return Err(ExpectedSyntax("at most 1024 bytes"));
    }
    let mut parser = ConstraintParser(text);
    let constraint = if text.is_empty() { Some(Constraint::default()) } else { parser.whole() };
    constraint.filter(|_| parser.0.is_empty()).ok_or(FORMS)
}

#[derive(Clone, Copy, PartialEq)]
enum FeatureOperator {
    And,
    Or,
}

struct ConstraintParser<'a>(&'a str);

impl ConstraintParser<'_> {
    fn whole(&mut self) -> Option<Constraint> {
        let mut constraint = Constraint::default();
        let mut operator = FeatureOperator::And;
        let mut has_or = false;
        loop {
            if self.eat('[') {
                self.bracket(&mut constraint)?;
            } else {
                match (self.operand(0)?, self.count()?) {
                    (test, 0) => {
                        constraint.each =
                            Some(FeatureTest::join(constraint.each.take(), operator, test))
                    }
                    counted => constraint.counts.push(counted),
                }
            }
            let Some(next) = self.operator() else { break };
            operator = next;
            has_or = has_or || next == FeatureOperator::Or;
        }
        // Brackets and counts apply to the whole job, so they cannot be an operand of `|`.
        (!has_or || constraint.alike.is_empty() && constraint.counts.is_empty())
            .then_some(constraint)
    }

    fn bracket(&mut self, constraint: &mut Constraint) -> Option<()> {
        let mut operands = vec![(self.operand(0)?, self.count()?)];
        let mut operators = Vec::new();
        while let Some(operator) = self.operator() {
            operators.push(operator);
            operands.push((self.operand(0)?, self.count()?));
        }
        self.eat(']').then_some(())?;
        if !operators.contains(&FeatureOperator::Or) {
            constraint
                .counts
                .extend(operands.into_iter().map(|(test, count)| (test, count.max(1))));
            return Some(());
        }
        let is_plain = !operators.contains(&FeatureOperator::And)
            && operands.iter().all(|(_, count)| *count == 0);
        (is_plain && constraint.alike.is_empty())
            .then(|| constraint.alike.extend(operands.into_iter().map(|(test, _)| test)))
    }

    fn operand(&mut self, depth: usize) -> Option<FeatureTest> {
        if !self.eat('(') {
            return Some(self.word())
                .filter(|name| !name.is_empty())
                .map(|name| FeatureTest::Has(name.into()));
        }
        (depth < DEPTH).then_some(())?;
        let mut test = self.operand(depth + 1)?;
        while let Some(operator) = self.operator() {
            test = FeatureTest::join(Some(test), operator, self.operand(depth + 1)?);
        }
        self.eat(')').then_some(test)
    }

    /// Reads `*COUNT`, or returns 0 if there is no count.
    fn count(&mut self) -> Option<u32> {
        if self.eat('*') { number(self.word()).filter(|count| *count > 0) } else { Some(0) }
    }

    fn operator(&mut self) -> Option<FeatureOperator> {
        let and = self.eat('&') || self.eat(',');
        and.then_some(FeatureOperator::And).or_else(|| self.eat('|').then_some(FeatureOperator::Or))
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
