//! What jobs and balances from another scheduler add to the usage here.

use muster_core::facts::Payer;
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::tres::METERED_SECOND;

use crate::accounting::directory::{account, member};
use crate::world::*;

const DAY: i64 = 86_400;
/// When each test begins, in seconds.
const NOW: i64 = 100 * DAY;

/// The user `OWNER` is in `lab`, which is below `science`.
fn world(lines: &str) -> World {
    let mut world = World::with(lines);
    let tree = [account("science", "root", 1, &[]), account("lab", "science", 1, &[])];
    world.edit(ROOT, [tree.concat(), member(OWNER, "lab", 1, &[])]).unwrap();
    world.wait(NOW as u64);
    world
}

fn lasting() -> World {
    world("PriorityDecayHalfLife=0")
}

/// A job that had two CPUs and a billing of 2, for the 1,000 seconds up to `end_s`.
fn job(id: u64, end_s: i64) -> ImportedJob {
    let share = Share { node: "old".into(), cpus: vec![0, 1], ..Share::default() };
    let charge = Some(Charge { billing_millionths: 2_000_000, ..Charge::default() });
    ImportedJob {
        attempt: Some(AttemptId { job: id, attempt: 0 }),
        owner: Some(user(OWNER)),
        spec: Some(spec("A=lab q=normal")),
        start_ms: Some((end_s - 1000) * 1000),
        end_ms: end_s * 1000,
        allocation: Some(Allocation { partition: "all".into(), shares: vec![share], charge }),
        state: JobState::Completed.into(),
        ..ImportedJob::default()
    }
}

fn billed(mut job: ImportedJob, partition: &str, whole: u64) -> ImportedJob {
    let allocation = job.allocation.as_mut().unwrap();
    allocation.partition = partition.into();
    allocation.charge.as_mut().unwrap().billing_millionths = whole * 1_000_000;
    job
}

/// Each row is an account, whether it is `OWNER`'s part of it, and its RawUsage.
fn balances(taken_s: i64, rows: &[(&str, bool, u64)]) -> Import {
    let balances = rows.iter().map(|&(account, is_users, usage)| Balance {
        account: account.into(),
        user: if is_users { user(OWNER).name } else { String::new() },
        seconds: [("billing".into(), usage)].into(),
        ..Balance::default()
    });
    let balances = Balances { taken_ms: taken_s * 1000, balances: balances.collect() };
    Import { balances: Some(balances), ..Import::default() }
}

impl World {
    fn import(&mut self, import: Import) -> Result<Imported, Code> {
        match self.ask(ROOT, Action::Import(import))? {
            reply::Result::Imported(counts) => Ok(counts),
            other => panic!("{other:?}"),
        }
    }

    fn import_jobs(&mut self, jobs: impl Into<Vec<ImportedJob>>) -> Imported {
        self.import(Import { jobs: jobs.into(), ..Import::default() }).unwrap()
    }

    fn seconds(&self, payer: Payer, tres: &str) -> u128 {
        self.state.meters().used(&payer, self.state.now()).get(tres) / METERED_SECOND
    }

    /// The account's usage, including all associations below it.
    pub fn used_by(&self, account: &str, tres: &str) -> u128 {
        let ids = self.state.directory().subtree(self.association(account, None).id);
        ids.into_iter().map(|id| self.seconds(Payer::Association(id), tres)).sum()
    }
}

#[test]
fn the_weights_here_give_the_fraction_of_a_bill_that_they_agree_with() {
    let cheap = "PartitionName=cheap Nodes=ALL TRESBillingWeights=CPU=0.278";
    let mut world = world(&format!("PriorityDecayHalfLife=0\n{cheap}"));
    assert_eq!(world.import_jobs([billed(job(1, NOW), "cheap", 0)]).roughly_billed, 0);
    assert_eq!(world.used_by("lab", "billing"), 556);
    let others = [billed(job(2, NOW), "cheap", 5), billed(job(3, NOW), "gone", 0)];
    assert_eq!(world.import_jobs(others).roughly_billed, 2);
    assert_eq!(world.used_by("lab", "billing"), 5556);
}

#[test]
fn a_qos_scales_the_usage_and_may_keep_its_own_from_decay() {
    let mut world = world("PriorityDecayHalfLife=1-0");
    let flags = vec![qos::Flag::NoDecay.into()];
    let usage_factor_millionths = Some(4_000_000);
    world.add_qos(Qos { name: "dear".into(), flags, usage_factor_millionths, ..Qos::default() });
    let two_days_ago = job(1, NOW - 2 * DAY + 500);
    world.import_jobs([ImportedJob { spec: Some(spec("A=lab q=dear")), ..two_days_ago }]);
    assert_eq!(world.used_by("lab", "billing"), 2000);
    assert_eq!(world.seconds(Payer::Qos("dear".into()), "billing"), 8000);
}

#[test]
fn only_the_present_period_counts_where_usage_is_reset() {
    // The quarter began on day 90.
    let mut world = world("PriorityDecayHalfLife=0 PriorityUsageResetPeriod=QUARTERLY");
    world.import(balances(80 * DAY, &[("lab", true, 7777)])).unwrap();
    world.import_jobs([job(1, 85 * DAY), job(2, 90 * DAY + 250), job(3, NOW)]);
    assert_eq!(world.used_by("lab", "billing"), 2500);
}

#[test]
fn what_ran_before_a_reset_there_or_here_does_not_count() {
    let mut world = lasting();
    let jobs = vec![job(1, NOW - 5000), job(2, NOW - 1000)];
    let usage_since_ms = (NOW - 1250) * 1000;
    world.import(Import { jobs, usage_since_ms, ..Import::default() }).unwrap();
    assert_eq!(world.used_by("lab", "billing"), 500);

    let science = world.association("science", None).id;
    world.edit(ROOT, [vec![Edit::ResetAssociation(science)]]).unwrap();
    world.wait(100);
    assert_eq!(world.import_jobs([job(3, NOW - 10), job(4, NOW + 100)]).counted_already, 2);
    assert_eq!(world.used_by("lab", "billing"), 200);
    assert_eq!(world.seconds(Payer::Qos("normal".into()), "billing"), 4500);
}

#[test]
fn jobs_that_share_an_id_are_each_taken_once_in_any_order() {
    let mut world = lasting();
    assert_eq!(world.import_jobs([job(1, NOW), job(1, NOW - DAY)]).added, 2);
    let again = world.import_jobs([job(1, NOW - 2 * DAY), job(1, NOW - DAY), job(1, NOW)]);
    assert_eq!((again.added, again.known), (1, 2));
    assert_eq!(world.used_by("lab", "billing"), 6000);
}

#[test]
fn the_usage_of_someone_who_has_left_stays_with_the_account() {
    let mut world = lasting();
    world.import_jobs([ImportedJob { owner: Some(user(7)), ..job(1, NOW) }]);
    assert_eq!(world.used_by("lab", "billing"), 2000);
}

#[test]
fn jobs_and_balances_count_once_in_either_order_and_beside_what_ran_here() {
    let rows = [("root", false, 90), ("science", false, 70), ("lab", false, 45), ("lab", true, 40)];
    let jobs = Import { jobs: vec![job(50, NOW - 2000)], ..Import::default() };
    let balances = balances(NOW - 600, &rows);
    for order in [[&jobs, &balances, &balances, &jobs], [&balances, &jobs, &jobs, &balances]] {
        let mut world = lasting();
        let own = world.submit_as(OWNER, "A=lab");
        world.wait(7);
        world.cancel(ROOT, own).unwrap();
        world.finish(own, Outcome { end_ms: (NOW + 7) * 1000, ..exited(0) });
        for import in order {
            world.import(import.clone()).unwrap();
        }
        let used = ["root", "science", "lab"].map(|account| world.used_by(account, "billing"));
        assert_eq!(used, [97, 77, 52]);
        assert_eq!(world.used_by("lab", "cpu"), 2007, "the balances have no CPU time");

        world.import_jobs([job(51, NOW - 500)]);
        assert_eq!(world.used_by("lab", "billing"), 252, "it was running when they were taken");
    }
}

#[test]
fn a_later_balance_takes_the_place_of_an_earlier_and_a_stale_one_is_refused() {
    let mut world = lasting();
    world.import(balances(NOW - 900, &[("lab", false, 45), ("lab", true, 45)])).unwrap();
    world.import(balances(NOW - 800, &[("science", false, 100)])).unwrap();
    assert_eq!([world.used_by("science", "billing"), world.used_by("lab", "billing")], [100, 45]);
    let older = world.import(balances(NOW - 850, &[("lab", true, 60)])).unwrap();
    assert_eq!((older.added, older.known), (0, 1));

    world.import_jobs([job(1, NOW)]);
    assert_eq!(world.import(balances(NOW - 1, &[("lab", true, 60)])), Err(Code::InvalidImport));
    assert_eq!(world.import(balances(NOW + DAY, &[("lab", true, 60)])), Err(Code::InvalidImport));
}

#[test]
fn a_balance_decays_from_when_it_was_taken() {
    let mut world = world("PriorityDecayHalfLife=1-0");
    world.import(balances(NOW - DAY, &[("lab", true, 1000)])).unwrap();
    assert_eq!(world.used_by("lab", "billing"), 500);
    world.import(balances(NOW - 5, &[("lab", true, 45)])).unwrap();
    assert_eq!(world.used_by("lab", "billing"), 45);
}

#[test]
fn at_format_1_a_job_has_one_weight_for_all_and_balances_wait() {
    let mut world = lasting();
    world.apply(vec![event::Kind::Founded(Founded { format_version: 1, ..Founded::default() })]);
    let mut logged = ImportedJob { weight_billionths: 250_000_000, ..job(1, NOW) };
    logged.spec.as_mut().unwrap().association = world.association("lab", Some(OWNER)).id;
    let charge = logged.allocation.as_mut().unwrap().charge.as_mut().unwrap();
    charge.usage_factor_millionths = 1_000_000;
    world.apply(vec![event::Kind::JobImported(Box::new(logged))]);
    assert_eq!(world.used_by("lab", "billing"), 500);
    assert_eq!(world.seconds(Payer::Qos("normal".into()), "billing"), 500);

    assert_eq!(world.import_jobs([job(1, NOW), job(2, NOW)]).added, 1);
    assert_eq!(world.import(balances(NOW, &[("lab", true, 45)])), Err(Code::NeedsUpgrade));
}
