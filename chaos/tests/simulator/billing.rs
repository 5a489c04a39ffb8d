//! Closed periods: what becomes a correction, and with which figures. In every run, the checkers see that
//! no closed statement changes and that all statements add up.

use std::sync::Arc;

use muster_chaos::sim::{Fault, ROOT, Sim, import, job};
use muster_proto::v1::command::Action;
use muster_proto::v1::edit::Kind as Change;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::statement_line::Kind;
use muster_proto::v1::{Association, BillingPeriod, Rename, Statement, reply};
use tokio::time::sleep;

use crate::stage::*;

const FOR_EVER_MS: i64 = 4_000_000_000_000;

/// Closes the time from `start_ms` up to the present second, and returns its end.
async fn close(sim: &Arc<Sim>, start_ms: i64) -> i64 {
    let end_ms = sim.now().0 / 1000 * 1000;
    let reply = sim.execute(ROOT, Action::ClosePeriod(BillingPeriod { start_ms, end_ms })).await;
    assert!(matches!(reply, Some(reply::Result::Done(_))), "{reply:?}");
    end_ms
}

fn corrections(statement: &Statement) -> Vec<(Kind, &str, &str, i64)> {
    let lines = statement.corrections.iter();
    lines.map(|line| (line.kind(), &*line.user, &*line.job, line.cpu_seconds)).collect()
}

#[test]
fn a_job_that_had_ended_unheard_is_billed_to_the_close_and_then_refunded() {
    play(async |sim| {
        start(sim, job(runs(1), whole(1))).await;
        let closing = async {
            sleep(seconds(3)).await;
            let end_ms = close(sim, 0).await;
            (end_ms, sim.statement("big", 0, end_ms).await)
        };
        let ((), (end_ms, closed)) =
            tokio::join!(biased; sim.inject(Fault::AgentCrash, 1, seconds(4)), closing);
        let attempt = ended(sim, 1).await.last().clone();
        let billed = 8 * (end_ms / 1000 - attempt.started_ms / 1000);
        assert_eq!(closed.total.as_ref().unwrap().cpu_seconds, billed);
        assert_eq!(sim.statement("big", 0, end_ms).await, closed);

        let refund = attempt.cpu_seconds() as i64 - billed;
        let open = sim.statement("big", end_ms, FOR_EVER_MS).await;
        assert!(refund < 0);
        assert_eq!(corrections(&open), [(Kind::LateEnding, "u1001", "1", refund)]);
    });
}

#[test]
fn each_change_of_the_past_is_a_correction_in_exactly_one_period() {
    play(async |sim| {
        let then_ms = sim.now().0 / 1000 * 1000 - 500_000;
        sim.execute(ROOT, import(7, "u1002", then_ms, then_ms + 10_000)).await;
        let first_ms = close(sim, 0).await;
        let first = sim.statement("root", 0, first_ms).await;
        assert_eq!(first.total.as_ref().unwrap().cost, "20");

        sim.execute(ROOT, import(8, "u1002", then_ms, then_ms + 100_000)).await;
        sleep(seconds(1)).await;
        let second_ms = close(sim, first_ms).await;
        let [account, parent] = ["big", "small"].map(String::from);
        let moved = Association { account, parent, shares: Some(3), ..Association::default() };
        let renamed = Rename { from: "u1002".into(), to: "new".into() };
        sim.edit_accounts([Change::Association(moved), Change::RenamePerson(renamed)]).await;
        sim.inject(Fault::DamagedShelf, leader(sim).await, seconds(1)).await;
        sim.inject(Fault::Blackout, 0, seconds(1)).await;

        assert_eq!(sim.statement("root", 0, first_ms).await, first);
        let second = sim.statement("root", first_ms, second_ms).await;
        assert_eq!(corrections(&second), [(Kind::Import, "u1002", "8", 200)]);
        assert_eq!(
            corrections(&sim.statement("root", second_ms, FOR_EVER_MS).await),
            [(Kind::Rename, "new", "", 220), (Kind::Rename, "u1002", "", -220)]
        );
        let of_new_parent = sim.statement("small", second_ms, FOR_EVER_MS).await;
        assert_eq!(corrections(&of_new_parent), [(Kind::Move, "new", "", 220)]);
        let later = sim.statement("root", second_ms + 1000, FOR_EVER_MS).await;
        assert_eq!((later.corrections, later.corrections_at_ms), (vec![], Some(second_ms)));

        let period = BillingPeriod { start_ms: second_ms, end_ms: second_ms + 1000 };
        let reply = sim.execute(ALICE, Action::ClosePeriod(period)).await;
        assert!(
            matches!(reply, Some(reply::Result::Refused(it)) if it.code() == Code::AccessDenied)
        );
    });
}
