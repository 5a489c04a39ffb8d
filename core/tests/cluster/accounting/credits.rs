//! Credits: who may cause one, and what it takes from the meters.

use muster_core::facts::Payer;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::limit::Kind::GrpTresMins;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::units::JobId;

use crate::accounting::directory::*;
use crate::world::*;

const NO_DECAY: &str = "PriorityDecayHalfLife=0\n";

/// The account has 10 CPU minutes.
fn lab(lines: &str) -> World {
    let mut world = World::with(&format!("{ENFORCED}{lines}"));
    let lab = account("lab", "root", 1, &[limit(GrpTresMins, "cpu", 10)]);
    world.edit(ROOT, [lab, member(OWNER, "lab", 1, &[]), member(7, "lab", 1, &[])]).unwrap();
    world
}

impl World {
    fn run_for(&mut self, uid: u32, seconds: u64, kind: outcome::Kind) -> JobId {
        let job = self.submit_as(uid, "c=2 no-requeue");
        (0..seconds / 60).for_each(|_| self.wait(60));
        self.finish(job, Outcome { end_ms: self.state.now().0, ..ended_as(kind) });
        job
    }

    fn credit(&mut self, uid: u32, job: JobId) -> Result<(), Code> {
        let attempts = vec![AttemptId { job: job.0, attempt: 0 }; 2];
        self.ask(uid, Action::Credit(CreditAttempts { attempts, ..<_>::default() })).map(drop)
    }

    /// Of a user's association or the account's own, and of the QOS.
    fn cpu_seconds(&self, uid: Option<u32>) -> [u128; 2] {
        let own = Payer::Association(self.association("lab", uid).id);
        let used = |payer| self.state.meters().used(&payer, self.state.now()).get("cpu");
        [own, Payer::Qos("normal".into())].map(|payer| used(payer) / 1_000_000_000)
    }
}

#[test]
fn an_administrator_credits_an_ended_attempt_once_and_its_budget_is_free_again() {
    let mut world = lab(NO_DECAY);
    world.run_for(OWNER, 60, outcome::Kind::Ran);
    let job = world.run_for(OWNER, 240, outcome::Kind::Ran);
    let next = world.submit("t=1");
    assert_eq!(world.status(next), "AssocGrpCPUMinutesLimit");
    assert_eq!(world.credit(OWNER, job), Err(Code::AccessDenied));
    assert_eq!(world.credit(ROOT, next), Err(Code::NotEnded));
    assert_eq!(world.credit(ROOT, JobId(99)), Err(Code::InvalidJobId));
    world.credit(ROOT, job).unwrap();
    assert_eq!(world.credit(ROOT, job), Err(Code::Disabled));
    assert_eq!(world.cpu_seconds(Some(OWNER)), [120, 120]);
    assert_eq!(world.view(next).state(), JobState::Running);
}

#[test]
fn a_lost_node_is_credited_only_if_the_site_asks_and_a_lost_supervisor_never() {
    for (setting, left) in [("", 360), ("CreditNodeFailures=YES", 240)] {
        let mut world = lab(&format!("{NO_DECAY}{setting}"));
        for kind in [outcome::Kind::Lost, outcome::Kind::PrologFailed] {
            let job = world.run_for(OWNER, 60, kind);
            assert_eq!(world.status(job), "NodeFail");
        }
        world.submit("c=2 w=g1 no-requeue");
        world.wait(60);
        world.set_nodes("g1", Change::Down);
        assert_eq!(world.cpu_seconds(Some(OWNER)), [left; 2]);
    }
}

#[test]
fn all_components_are_credited_with_one_that_lost_a_node() {
    for requeue in ["", " no-requeue"] {
        for (lost, other_offset) in [("g1", 1), ("g2", 0)] {
            let mut world = lab(&format!("{NO_DECAY}CreditNodeFailures=YES"));
            let first = world.submit(&format!("w=g1{requeue} : w=g2{requeue}"));
            world.wait(60);
            world.set_nodes(lost, Change::Down);
            assert_eq!(world.cpu_seconds(Some(OWNER)), [60, 60]);
            let outcome = Outcome { end_ms: world.state.now().0, ..exited(0) };
            world.finish(JobId(first.0 + other_offset), outcome);
            assert_eq!(world.cpu_seconds(Some(OWNER)), [0, 0], "{lost}{requeue}");
        }
    }
}

#[test]
fn a_credit_takes_only_what_decay_has_left_of_its_attempt() {
    let mut world = lab("PriorityDecayHalfLife=10 PriorityCalcPeriod=1");
    let job = world.run_for(OWNER, 240, outcome::Kind::Ran);
    (0..10).for_each(|_| world.wait(60));
    world.run_for(7, 120, outcome::Kind::Ran);
    let [others, all] = world.cpu_seconds(Some(7));
    world.credit(ROOT, job).unwrap();
    let [own, rest] = world.cpu_seconds(Some(OWNER));
    assert!(all > others + 100 && own == 0 && rest.abs_diff(others) <= 1, "{own} {rest} {others}");
}

#[test]
fn a_credit_takes_nothing_that_was_used_after_a_reset() {
    let mut world = lab(NO_DECAY);
    let [first, second] = [(); 2].map(|()| world.run_for(OWNER, 60, outcome::Kind::Ran));
    world.edit(ROOT, [vec![Edit::ResetAssociation(world.association("lab", None).id)]]).unwrap();
    world.run_for(OWNER, 60, outcome::Kind::Ran);
    world.credit(ROOT, first).unwrap();
    assert_eq!(world.cpu_seconds(Some(OWNER)), [120, 240]);

    let reset = parse(&format!("{ENFORCED}{NO_DECAY}PriorityUsageResetPeriod=NOW"));
    world.ask(ROOT, Action::Configure(reset)).unwrap();
    world.run_for(OWNER, 60, outcome::Kind::Ran);
    world.credit(ROOT, second).unwrap();
    assert_eq!(world.cpu_seconds(Some(OWNER)), [120, 120]);
}

#[test]
fn the_credit_of_a_user_who_has_left_goes_to_the_account() {
    let mut world = lab(NO_DECAY);
    let job = world.run_for(7, 60, outcome::Kind::Ran);
    let own = world.association("lab", Some(7));
    world
        .edit(ROOT, [vec![Edit::RemoveAssociation(own.id), Edit::RemovePerson(own.user)]])
        .unwrap();
    assert_eq!(world.cpu_seconds(None), [120, 120]);
    world.credit(ROOT, job).unwrap();
    assert_eq!(world.cpu_seconds(None), [0, 0]);
}

#[test]
fn a_job_that_outlived_a_node_is_credited_at_each_of_its_sizes() {
    let mut world = lab(NO_DECAY);
    world.run_for(OWNER, 60, outcome::Kind::Ran);
    let job = world.submit("w=g[1-2] N=2 no-kill");
    world.wait(60);
    world.set_nodes("g2", Change::Down);
    world.wait(60);
    world.finish(job, Outcome { end_ms: world.state.now().0, ..exited(0) });
    assert_eq!(world.cpu_seconds(Some(OWNER)), [300, 300]);
    world.credit(ROOT, job).unwrap();
    assert_eq!(world.cpu_seconds(Some(OWNER)), [120, 120]);
}
