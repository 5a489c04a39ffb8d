//! Closes periods, reads their statements and goodput, and rewrites the past with imports, renames and
//! credits.

use std::sync::Arc;

use muster_proto::v1::command::Action;
use muster_proto::v1::edit::Kind as Change;
use muster_proto::v1::query::Subject;
use muster_proto::v1::statement_line::Kind;
use muster_proto::v1::{
    Allocation, Answer, Association, AttemptId, BillingPeriod, Charge, CreditAttempts,
    GoodputQuery, Import, ImportedJob, JobSpec, JobState, Person, Rename, Share, Statement,
    StatementQuery, User,
};
use tokio::time::sleep;

use super::WorkloadInputs;
use super::sharing::edits;
use crate::check::Rule;
use crate::sim::{EPOCH, ROOT, Sim, millis, pick};

/// Every imported job of a random run has this id, which no other request names.
pub const IMPORTED_ID: u64 = 1;
const STATED_ACCOUNTS: [&str; 3] = ["root", "big", "small"];
/// The owner of the imported jobs goes by these names in turn.
const NAMES: [&str; 2] = ["elsewhere", "renamed"];
/// How many times a run imports a job or renames its owner.
const REWRITES: usize = 8;

fn whole_second(time_ms: i64) -> i64 {
    time_ms / 1000 * 1000
}

/// Some periods have not ended, or do not follow the last one.
pub fn close_period(draw: &mut WorkloadInputs) -> BillingPeriod {
    draw.mostly_as_root();
    let first_ms = pick(&mut draw.rng, &[0, EPOCH.0 - 20_000]);
    let next_ms = draw.closed_periods.last().map_or(first_ms, |last| last.end_ms);
    BillingPeriod {
        start_ms: next_ms + if draw.one_in(10) { 1000 } else { 0 },
        end_ms: whole_second(draw.now_ms + draw.rng.i64(-1000..200)),
    }
}

/// Mostly of a closed period, and otherwise of part of one, of several, or of the open one.
pub fn statement(draw: &mut WorkloadInputs) -> StatementQuery {
    let account = pick(&mut draw.rng, &STATED_ACCOUNTS);
    let closed = draw.rng.choice(&draw.closed_periods).copied();
    match closed.filter(|_| !draw.one_in(4)) {
        Some(period) if draw.one_in(4) => query(account, period.end_ms - 2000, period.end_ms),
        Some(period) => query(account, period.start_ms, period.end_ms),
        None => StatementQuery { account: account.into(), ..StatementQuery::default() },
    }
}

/// Some attempts have not ended, never ran or are credited already.
pub fn credit(draw: &mut WorkloadInputs) -> CreditAttempts {
    draw.mostly_as_root();
    let attempt = AttemptId { job: draw.job(), attempt: draw.one_in(6).into() };
    CreditAttempts { attempts: vec![attempt; draw.rng.usize(1..3)], reason: "a fault".into() }
}

/// Of a few seconds around the present, so that jobs straddle both ends.
pub fn goodput(draw: &mut WorkloadInputs) -> GoodputQuery {
    let since_ms = draw.now_ms - draw.rng.i64(0..15_000);
    GoodputQuery { since_ms, until_ms: since_ms + draw.rng.i64(0..15_000) }
}

fn query(account: &str, start_ms: i64, end_ms: i64) -> StatementQuery {
    let [start_ms, end_ms] = [start_ms, end_ms].map(Some);
    StatementQuery { account: account.into(), start_ms, end_ms, ..StatementQuery::default() }
}

/// Imports a job of the account `big` that had two CPUs and a billing of 2.
pub fn import(id: u64, owner: &str, start_ms: i64, end_ms: i64) -> Action {
    let share = Share { node: "old".into(), cpus: vec![0, 1], ..Share::default() };
    let charge = Some(Charge { billing_millionths: 2_000_000, ..Charge::default() });
    let job = ImportedJob {
        attempt: Some(AttemptId { job: id, attempt: 0 }),
        owner: Some(User { uid: 2000, name: owner.into(), ..User::default() }),
        spec: Some(JobSpec { account: "big".into(), ..JobSpec::default() }),
        submit_ms: start_ms,
        start_ms: Some(start_ms),
        end_ms,
        allocation: Some(Allocation { partition: "all".into(), shares: vec![share], charge }),
        state: JobState::Completed.into(),
        ..ImportedJob::default()
    };
    Action::Import(Import { jobs: vec![job], ..Import::default() })
}

impl Sim {
    /// Takes [`IMPORTED_ID`], so call this before any job is submitted.
    pub(in crate::sim) async fn import_first_job(self: &Arc<Self>) {
        let [name, account] = [NAMES[0], "big"].map(String::from);
        let person =
            Person { name: name.clone(), default_account: account.clone(), ..<_>::default() };
        let member = Association { user: name, account, shares: Some(1), ..<_>::default() };
        self.edit_accounts([Change::Person(person), Change::Association(member)]).await;
        self.execute(ROOT, import(IMPORTED_ID, NAMES[0], EPOCH.0 - 30_000, EPOCH.0)).await;
    }

    pub(in crate::sim) async fn rewrite_the_past(self: &Arc<Self>) {
        let mut rng = self.rng();
        for _ in 0..REWRITES {
            sleep(millis(rng.u64(..3000))).await;
            let is_renamed = {
                let associations = &self.checker().audit.accounts.associations;
                associations.values().any(|it| it.user == NAMES[1])
            };
            let [from, to] =
                [is_renamed, !is_renamed].map(|nth| NAMES[usize::from(nth)].to_owned());
            if rng.u32(..4) == 0 {
                self.edit_accounts([Change::RenamePerson(Rename { from, to })]).await;
            } else {
                let end_ms = self.now().0 - rng.i64(0..20_000);
                let job = import(IMPORTED_ID, &from, end_ms - rng.i64(0..20_000), end_ms);
                self.execute(ROOT, job).await;
            }
        }
    }

    pub async fn edit_accounts(self: &Arc<Self>, changes: impl IntoIterator<Item = Change>) {
        let revision = self.checker().audit.accounts.revision;
        self.execute(ROOT, Action::EditDirectory(edits(revision, changes))).await;
    }

    pub async fn statement(
        self: &Arc<Self>,
        account: &str,
        start_ms: i64,
        end_ms: i64,
    ) -> Statement {
        let answer = self.read(ROOT, Subject::Statement(query(account, start_ms, end_ms))).await;
        let Answer { statement, refused, .. } = answer.unwrap_or_default();
        statement.unwrap_or_else(|| {
            let what =
                format!("no statement of {account} from {start_ms} to {end_ms}: {refused:?}");
            self.judge(Err(Rule::Progress.broken(what)));
            Statement::default()
        })
    }

    /// Reads the goodput of all time, and of both sides of some moment.
    pub(in crate::sim) async fn read_all_goodput(self: &Arc<Self>) {
        let cut_ms = self.rng().i64(EPOCH.0..=self.now().0.max(EPOCH.0));
        for (since_ms, until_ms) in [(0, i64::MAX), (0, cut_ms), (cut_ms, i64::MAX)] {
            let query = Subject::Goodput(GoodputQuery { since_ms, until_ms });
            if self.read(ROOT, query).await.is_none() {
                self.judge(Err(Rule::Progress.broken("goodput is never reported")));
            }
        }
    }

    /// Reads the statement of each closed period and of the time around them, once no job runs.
    pub(in crate::sim) async fn read_all_statements(self: &Arc<Self>) {
        let mut bounds = vec![0];
        let closed = Vec::from_iter(self.checker().audit.periods.iter().map(|it| it.period));
        bounds.extend(closed.iter().flat_map(|period| [period.start_ms, period.end_ms]));
        bounds.push(whole_second(i64::MAX));
        bounds.dedup();
        for account in STATED_ACCOUNTS.into_iter().filter(|_| !closed.is_empty()) {
            let mut statements = Vec::new();
            for pair in bounds.windows(2) {
                statements.push(self.statement(account, pair[0], pair[1]).await);
            }
            self.judge(self.checker().check_sum(&statements));
            for line in statements.iter().flat_map(|statement| &statement.corrections) {
                self.count(seen(line.kind()), 1);
            }
        }
    }
}

fn seen(correction: Kind) -> &'static str {
    match correction {
        Kind::Import => "seen: corrections for imports",
        Kind::LateEnding => "seen: corrections for late endings",
        Kind::Credit => "seen: corrections for credits",
        Kind::Suspension => "seen: corrections for suspensions",
        Kind::Move => "seen: corrections for moves",
        Kind::Rename => "seen: corrections for renames",
        Kind::Usage | Kind::Total => panic!("{correction:?} is no correction"),
    }
}
