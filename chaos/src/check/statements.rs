//! Checks statements. One of closed time never changes, and has the audit's own figures as of the closing
//! entry. Those of all time add up to the audit's figures now.

use std::collections::BTreeMap;

use muster_proto::v1::{Answer, BillingPeriod, Statement, StatementLine};

use super::checker::ClusterChecker;
use super::log::CpuSeconds;
use super::{RuleResult, require};

/// The first statement that was seen of each account and stretch of closed time.
pub(super) type KeptStatements = BTreeMap<(String, i64, i64), Statement>;

fn check_lines<'a>(
    account: &str,
    lines: impl IntoIterator<Item = &'a StatementLine>,
    due: &CpuSeconds,
) -> RuleResult {
    let mut shown = CpuSeconds::new();
    for line in lines {
        *shown.entry((account.into(), line.user.clone())).or_default() += line.cpu_seconds;
    }
    shown.retain(|_, seconds| *seconds != 0);
    let mut due = due.clone();
    due.retain(|(of, _), _| of == account);
    require!(Statements, shown == due, "the CPU seconds are stated as {shown:?}, not {due:?}");
    Ok(())
}

impl ClusterChecker {
    pub fn stated(&mut self, statement: &Statement) -> RuleResult {
        let Statement { account, start_ms, end_ms, .. } = statement;
        let index = statement.head.as_ref().map_or(0, |head| head.index);
        let closed = Vec::from_iter(self.audit.periods.iter().filter(|it| it.index <= index));
        let is_closed = closed.first().is_some_and(|first| first.period.start_ms <= *start_ms)
            && closed.last().is_some_and(|last| *end_ms <= last.period.end_ms);
        require!(Statements, statement.closed == is_closed, "{statement:?} has the wrong status");
        if !is_closed {
            return Ok(());
        }
        let period = BillingPeriod { start_ms: *start_ms, end_ms: *end_ms };
        if let Some(logged) = closed.iter().find(|it| it.period == period) {
            require!(Statements, index == logged.index, "{period:?} cites #{index}");
            check_lines(account, &statement.usage, &logged.used)?;
        }
        let key = (account.clone(), *start_ms, *end_ms);
        let first = self.statements.entry(key).or_insert_with(|| statement.clone());
        require!(Statements, first == statement, "{first:?} has become {statement:?}");
        Ok(())
    }

    /// `statements` are of one account, and cover all time once. No job may be running.
    pub fn check_sum(&self, statements: &[Statement]) -> RuleResult {
        let lines = statements.iter().flat_map(|it| it.usage.iter().chain(&it.corrections));
        let due = self.audit.cpu_seconds(BillingPeriod { start_ms: 0, end_ms: i64::MAX });
        check_lines(&statements[0].account, lines, &due)
    }

    pub(super) fn check_periods(&self, answer: &Answer) -> RuleResult {
        let logged = self.audit.periods.iter().filter(|closed| closed.index <= answer.index);
        let due = Vec::from_iter(logged.map(|closed| {
            let hash = blake3::Hash::from(self.positions[closed.index as usize].hash);
            (closed.period, closed.index, hash.to_string())
        }));
        let shown = Vec::from_iter(answer.closed_periods.iter().map(|closed| {
            let head = closed.head.clone().unwrap_or_default();
            (closed.period.unwrap_or_default(), head.index, head.hash)
        }));
        require!(Statements, shown == due, "the closed periods are {shown:?}, not {due:?}");
        Ok(())
    }
}
