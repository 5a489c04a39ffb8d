//! `muster log verify --policy` against a scheduler that favours one user. Every other run shows that it
//! passes an honest one.

use muster_chaos::check::Rule;
use muster_chaos::sim::{self, job};

use crate::stage::*;

const BOB: u32 = 1002;

/// Two users take turns to ask for the same node, and each of Bob's jobs has this name.
fn contest(name: &str) -> sim::SimReport {
    sim::run_scenario(0, async |sim| {
        while !nodes(sim).await.iter().all(|node| node.attending) {}
        for user in [BOB, ALICE, BOB, ALICE, BOB] {
            let mut request = job(runs(5), whole(0));
            if user == BOB {
                request.spec.as_mut().unwrap().name = name.into();
            }
            sim.submit(user, request).await.unwrap();
        }
    })
}

#[test]
fn a_scheduler_that_favours_one_user_is_caught() {
    assert_eq!(contest("honest").violation, None);
    let violation = contest("planted favour").violation.unwrap();
    assert_eq!(violation.rule, Rule::Policy);
    assert!(violation.what.contains("job 3 of u1002 starts before job 2 of u1001"), "{violation}");
}
