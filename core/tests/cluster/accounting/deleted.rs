//! Where the past jobs of a deleted account are reported, and what is kept of the account.

use muster_core::state::State;
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::units::Time;

use crate::accounting::directory::{account, member};
use crate::world::*;

/// Makes `lab` below `science`, and `arts` beside it. Also returns a job that has ended in `lab`.
fn with_a_job(uid: u32) -> (World, JobView) {
    let mut world = World::new();
    let tree = [("science", "root"), ("arts", "root"), ("lab", "science")];
    let tree = tree.map(|(name, parent)| account(name, parent, 1, &[]));
    world.edit(ROOT, [tree.concat(), member(OWNER, "lab", 1, &[])]).unwrap();
    let id = world.submit_as(uid, "A=lab");
    world.wait(10);
    world.finish(id, exited(0));
    world.wait(10);
    let view = world.view(id);
    (world, view)
}

fn delete(world: &mut World, name: &str) {
    let directory = world.state.directory();
    let mut edits = Vec::new();
    for id in directory.subtree(world.association(name, None).id) {
        let association = directory.association(id).unwrap().clone();
        edits.push(Edit::RemoveAssociation(id));
        edits.push(match association.user.is_empty() {
            true => Edit::RemoveAccount(association.account),
            false => Edit::RemovePerson(association.user),
        });
    }
    world.edit(ROOT, [edits]).unwrap();
    world.wait(10);
}

fn above(world: &World, job: &JobView) -> String {
    let state = State::from(world.state.facts().clone());
    state.directory().accounts_above(job.spec.as_ref().unwrap(), Time(job.submit_ms)).join("/")
}

#[test]
fn past_jobs_stay_below_the_accounts_that_theirs_was_deleted_from() {
    // User 7 has no association.
    for uid in [OWNER, 7] {
        let (mut world, job) = with_a_job(uid);
        delete(&mut world, "lab");
        assert_eq!(above(&world, &job), "root/science");
        delete(&mut world, "science");
        assert_eq!(above(&world, &job), "root/science");

        world
            .edit(ROOT, [account("lab", "arts", 1, &[]), account("science", "arts", 1, &[])])
            .unwrap();
        assert_eq!(above(&world, &job), "root/science");
        let later = world.submit_as(uid, "A=lab");
        assert_eq!(above(&world, &world.view(later)), "root/arts");
    }
}

#[test]
fn an_account_that_is_moved_takes_along_the_past_of_those_deleted_from_it() {
    let (mut world, job) = with_a_job(OWNER);
    delete(&mut world, "lab");
    world.edit(ROOT, [account("science", "arts", 1, &[])]).unwrap();
    assert_eq!(above(&world, &job), "root/arts/science");
}

#[test]
fn only_what_had_jobs_is_kept() {
    let (mut world, _) = with_a_job(OWNER);
    delete(&mut world, "science");
    delete(&mut world, "arts");
    let all = world.state.directory().with_deleted();
    assert_eq!(Vec::from_iter(all.accounts.keys()), ["lab", "root", "science"]);
    assert_eq!(Vec::from_iter(all.people.keys()), ["root", "u1000"]);
    assert!(all.find("lab", "u1000", "").is_some());
}
