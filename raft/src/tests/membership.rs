//! Replacing a member that has lost its disk.

use super::cluster::{Cluster, eventually, simulate};
use super::{attachment, member};
use crate::*;

fn successor(of: u64, id: u64) -> Member {
    Member { id, ..member(of) }
}

#[test]
fn a_wiped_member_rejoins_under_a_new_id_and_votes() {
    simulate(async {
        let mut cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let first = cluster.propose(leader, "a").await.unwrap();
        let [lost, kept] = cluster.others(leader)[..] else { unreachable!() };
        cluster.crash(lost);
        cluster.disks[&lost].wipe();
        assert!(matches!(Store::open(cluster.disks[&lost].clone()), Err(StoreError::Empty { .. })));

        cluster.add(successor(lost, 4), None).await;
        cluster.propose(leader, "b").await.unwrap();
        let waiting = cluster.log(4).status();
        assert_eq!(
            (waiting.role, waiting.term),
            (MemberRole::Learner, 0),
            "it refuses what is meant for the old id"
        );

        for _ in 0..2 {
            cluster.log(leader).admit(successor(lost, 4)).await.unwrap();
            let status = cluster.log(leader).status();
            assert_eq!(status.voters, [leader.min(kept), leader.max(kept), 4]);
            assert_eq!(status.members.len(), 3);
        }
        cluster.crash(leader);
        cluster.propose(cluster.leader().await, "c").await.unwrap();
        assert_eq!(cluster.settle().await, ["a", "b", "c"]);
        assert_eq!(
            cluster.log(4).attachment(first.index, &attachment("a").name).unwrap().unwrap(),
            attachment("a").bytes
        );
    });
}

#[test]
fn a_dismissal_waits_for_the_end_of_an_admission() {
    simulate(async {
        let mut cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let leaving = cluster.others(leader)[0];
        cluster.add(member(4), None).await;
        cluster.set_round_trip(std::time::Duration::from_millis(40));
        let log = cluster.log(leader).clone();
        let admitted = cluster.nodes[&leader].host.spawn(async move { log.admit(member(4)).await });
        eventually(|| cluster.log(leader).status().voters.contains(&4).then_some(())).await;
        assert!(!admitted.is_finished());

        cluster.log(leader).dismiss(&[member(leaving).name].into()).await.unwrap();
        let voters = cluster.log(leader).status().voters;
        assert!(voters.len() == 3 && voters.contains(&4) && !voters.contains(&leaving));
    });
}

#[test]
fn the_leader_can_be_lost_the_moment_a_member_counts_as_admitted() {
    let mut voted_sooner = false;
    for seed in 0..10 {
        simulate(async {
            let mut cluster = Cluster::of_three(seed).await;
            let leader = cluster.leader().await;
            assert!(cluster.log(leader).status().admitted);
            let lost = cluster.others(leader)[0];
            cluster.crash(lost);
            cluster.add(successor(lost, 4), None).await;

            let log = cluster.log(leader).clone();
            let admit = async move { log.admit(successor(lost, 4)).await };
            drop(cluster.nodes[&leader].host.spawn(admit));
            eventually(|| {
                let status = cluster.log(4).status();
                voted_sooner |= status.role == MemberRole::Follower && !status.admitted;
                status.admitted.then_some(())
            })
            .await;
            cluster.crash(leader);
            cluster.propose(cluster.leader().await, "a").await.unwrap();
        });
    }
    assert!(voted_sooner, "no run looked while the old member was still needed");
}

#[test]
fn a_bad_or_abandoned_admission_leaves_the_voters_alone() {
    simulate(async {
        let mut cluster = Cluster::of_three(2).await;
        let leader = cluster.leader().await;
        let log = cluster.log(leader).clone();
        let lost = cluster.others(leader)[0];
        assert_eq!(cluster.log(lost).admit(member(4)).await, Err(ChangeError::NotLeader));
        assert_eq!(
            log.admit(successor(leader, 4)).await,
            Err(ChangeError::ReplacesLeader(member(leader).name))
        );
        assert_eq!(log.admit(successor(9, lost)).await, Err(ChangeError::IdUsed(lost)));

        cluster.crash(lost);
        assert_eq!(
            log.admit(successor(lost, 4)).await,
            Err(ChangeError::NoAnswer(member(lost).name))
        );
        assert_eq!(log.status().voters, [1, 2, 3]);

        cluster.add(successor(lost, 5), None).await;
        log.admit(successor(lost, 5)).await.unwrap();
        let status = log.status();
        assert_eq!(
            status.members.iter().map(|member| member.id).collect::<Vec<_>>(),
            status.voters
        );
        assert_eq!(log.admit(member(lost)).await, Err(ChangeError::IdUsed(lost)));
    });
}
