//! An account's statement: its use and cost in a period, by user.
//!
//! Time that is closed is counted from the [`Books`] of the entry that closed it, and other time from
//! the present books. Where one closing's books and the next differ about earlier closed periods, the
//! difference is a correction, which is dated at the first second of the later period. So a closed
//! statement follows from the log up to its closing entry alone, and all statements add up to what
//! is known now.

mod books;
mod ledger;

use std::ops::Range;
use std::sync::Arc;

pub use books::{Books, Credits};
use ledger::Ledger;
use muster_proto::v1::statement_line::Kind;
use muster_proto::v1::{BilledRun, Refusal, Statement, StatementQuery};
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{Attempt, Time};
use muster_slurm::usage::Period;

use crate::facts::{ClosedPeriods, Job};
use crate::policy::privacy::PrivacyFilter;

/// What a statement reads beyond the state. It may also have what came after that state.
pub trait BillingHistory {
    type Error: From<Refusal>;

    /// The books of the entry that closed the period with this number.
    fn books(&self, number: usize) -> Result<Books, Self::Error>;

    fn ended(&self, attempt: Attempt) -> Result<Arc<Job>, Self::Error>;

    /// Visits the ended attempts that were alive in a period, each once.
    fn each_ended(&self, period: Period, visit: impl FnMut(&Job)) -> Result<(), Self::Error>;

    /// The attempts with these serial numbers that were imported into time that was closed.
    fn backdated(&self, serials: Range<u64>) -> Result<Vec<Attempt>, Self::Error>;

    fn credits(&self) -> Result<Credits, Self::Error>;
}

/// `present` has the books of the state that `privacy` looks at.
pub fn statement<H: BillingHistory>(
    query: StatementQuery,
    present: &Books,
    history: &H,
    privacy: &PrivacyFilter,
) -> Result<Statement, H::Error> {
    let closed = privacy.state.closed_periods();
    let heading = heading(query, present, privacy)?;
    let wanted = Period { since: Time(heading.start_ms), until: Time(heading.end_ms) };
    let mut is_known = present.directory.has_had_account(&heading.account);
    let credits = &history.credits()?;
    let mut maker =
        StatementMaker { ledger: Ledger::new(heading, privacy), closed, history, credits };

    let span = closed.span().unwrap_or(Period { since: Time(0), until: Time(0) });
    maker.count(present, wanted.within(Period { since: Time(0), until: span.since }))?;
    maker.count(present, wanted.within(Period { since: span.until, until: Time::FOR_EVER }))?;
    for number in closed.overlapping(wanted) {
        let books = history.books(number)?;
        let period = closed.period(number);
        maker.count(&books, wanted.within(period))?;
        if wanted.since <= period.since {
            maker.correct(number, &books)?;
        }
        let statement = &mut maker.ledger.statement;
        is_known |= books.directory.has_had_account(&statement.account);
        if statement.closed {
            statement.head = Some(books.head);
        }
    }
    if (wanted.since..wanted.until).contains(&span.until) {
        maker.correct(closed.count(), present)?;
    }

    let statement = maker.ledger.finish();
    let is_empty = statement.usage.is_empty() && statement.corrections.is_empty();
    // A reader who sees only their own lines does not learn which accounts there are.
    if is_empty && !is_known && statement.user.is_empty() {
        let detail = format!("there is no account {}", statement.account);
        return Err(refuse_with(Code::InvalidAccount, detail).into());
    }
    Ok(statement)
}

/// The statement without its lines. Under `PrivateData`, only an account's coordinators get other
/// users' lines.
fn heading(
    query: StatementQuery,
    present: &Books,
    privacy: &PrivacyFilter,
) -> Result<Statement, Refusal> {
    let StatementQuery { account, mut user, start_ms, end_ms, summed } = query;
    if account.is_empty() || account.len().max(user.len()) > NAME_BYTES {
        return Err(refuse_with(Code::Malformed, format!("a name has 1 to {NAME_BYTES} bytes")));
    }
    let account = account.to_lowercase();
    if (privacy.hidden.usage || privacy.hidden.directory) && !privacy.coordinates(&account) {
        let reader = privacy.user;
        let own = if reader.name.is_empty() { reader.uid.to_string() } else { reader.name.clone() };
        if !user.is_empty() && user != own {
            return Err(refuse_with(Code::AccessDenied, "PrivateData hides other users' usage"));
        }
        user = own;
    }
    let closed = privacy.state.closed_periods();
    let span = closed.span();
    let open_since_ms = span.map(|span| span.until.0);
    let end_ms = end_ms.unwrap_or((present.now().0 / 1000 + 1).saturating_mul(1000));
    let start_ms = start_ms.unwrap_or_else(|| closed.start_before(Time(end_ms)).0);
    let wanted = Period { since: Time(start_ms), until: Time(end_ms) };
    wanted.check().map_err(|cause| refuse_with(Code::InvalidTime, cause))?;
    Ok(Statement {
        head: Some(present.head.clone()),
        account,
        user,
        start_ms,
        end_ms,
        closed: span.is_some_and(|span| wanted.within(span) == wanted),
        summed,
        corrections_at_ms: open_since_ms.filter(|since_ms| *since_ms < start_ms),
        ..Statement::default()
    })
}

struct StatementMaker<'a, H> {
    ledger: Ledger<'a>,
    closed: &'a ClosedPeriods,
    history: &'a H,
    credits: &'a Credits,
}

impl<H: BillingHistory> StatementMaker<'_, H> {
    fn count(&mut self, books: &Books, period: Period) -> Result<(), H::Error> {
        each_run(self.history, self.credits, books, period, |run| {
            self.ledger.count((run, books), period)
        })
    }

    /// Adds the corrections of the period `number`, which `later` closed or has as the open one.
    fn correct(&mut self, number: usize, later: &Books) -> Result<(), H::Error> {
        let Some(last) = number.checked_sub(1) else { return Ok(()) };
        let Self { ledger, closed, history, credits } = self;
        let earlier = &history.books(last)?;
        let fixed = Period { since: closed.period(0).since, until: closed.period(last).until };
        let periods_of = |run: &BilledRun| {
            let until = Time(run.end_ms.saturating_add(1));
            let lasted = Period { since: Time(run.start_ms), until }.within(fixed);
            closed.overlapping(lasted).map(|number| closed.period(number))
        };
        let as_known_later = |attempt| match later.running.get(&attempt) {
            Some(run) => Ok(Some(run.clone())),
            None => history.ended(attempt).map(|job| later.ended_run(&job, credits)),
        };

        // Only an attempt that was running, was not in the log, or was credited since can have other figures.
        for (attempt, old) in earlier.running.iter().filter(|(_, run)| run.start_ms < fixed.until.0)
        {
            let Some(new) = &as_known_later(*attempt)? else { continue };
            let is_credited = credits.get(attempt).is_some_and(|it| *it < later.credits);
            let kind = match () {
                () if is_credited => Kind::Credit,
                () if new.end_ms < fixed.until.0 => Kind::LateEnding,
                () if new.credited_ms != old.credited_ms => Kind::Credit,
                () => Kind::Suspension,
            };
            for period in periods_of(old) {
                ledger.correct(period, Some((old, later)), (new, later), kind);
            }
        }
        for attempt in history.backdated(earlier.endings..later.endings)? {
            let Some(new) = &as_known_later(attempt)? else { continue };
            periods_of(new).for_each(|it| ledger.correct(it, None, (new, later), Kind::Import));
        }
        let since = earlier.credits..later.credits;
        for (attempt, _) in credits.iter().filter(|(_, number)| since.contains(*number)) {
            let job = history.ended(*attempt)?;
            let had_ended = job.end().is_some_and(|end| end.serial < earlier.endings);
            let runs = earlier.ended_run(&job, credits).zip(later.ended_run(&job, credits));
            let Some((old, new)) = &runs.filter(|_| had_ended) else { continue };
            for period in periods_of(old) {
                ledger.correct(period, Some((old, later)), (new, later), Kind::Credit);
            }
        }

        let top = ledger.statement.account.clone();
        if !earlier.is_rearranged_in(later, &top) {
            return Ok(());
        }
        each_run(*history, credits, earlier, fixed, |run| {
            let [was_below, is_below] = [earlier, later].map(|books| books.has_below(&top, run));
            let kind = if was_below == is_below { Kind::Rename } else { Kind::Move };
            for period in periods_of(run) {
                ledger.correct(period, Some((run, earlier)), (run, later), kind);
            }
        })
    }
}

/// Visits every run of these books that may count in a period.
fn each_run<H: BillingHistory>(
    history: &H,
    credits: &Credits,
    books: &Books,
    period: Period,
    mut visit: impl FnMut(&BilledRun),
) -> Result<(), H::Error> {
    if period.since >= period.until {
        return Ok(());
    }
    books.running.values().for_each(&mut visit);
    history.each_ended(period, |job| {
        if job.end().is_some_and(|end| end.serial < books.endings) {
            books.ended_run(job, credits).iter().for_each(&mut visit);
        }
    })
}
