//! A cluster that works: order, attachments, limits, restarts and handing over.

use std::io::ErrorKind;

use bytes::Bytes;

use super::cluster::{Cluster, eventually, simulate};
use super::{RecordingMachine, attachment, record};
use crate::*;

#[test]
fn pipelined_proposals_commit_in_order_with_the_same_hashes_everywhere() {
    simulate(async {
        let cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let texts: Vec<String> = (0..200).map(|n| n.to_string()).collect();
        let mut proposals = Vec::new();
        for text in &texts {
            proposals.push(cluster.log(leader).propose(record(text)).await);
        }
        for (proposal, text) in proposals.into_iter().zip(&texts) {
            let position = proposal.await.unwrap();
            let applied = &cluster.nodes[&leader].recorded.entries()[position.index as usize];
            let body = Some(record(text).body);
            let attachments = vec![attachment(text).name];
            assert_eq!(*applied, Committed { position, body, attachments });
        }
        assert_eq!(cluster.settle().await, texts);
    });
}

#[test]
fn only_the_leader_takes_proposals_and_reads() {
    simulate(async {
        let cluster = Cluster::of_three(2).await;
        let mut watcher = cluster.log(1).clone();
        while watcher.status().leader.is_none() {
            watcher.changed().await;
        }
        let leader = cluster.leader().await;
        assert_eq!(watcher.status().leader.unwrap().id, leader);
        let follower = cluster.others(leader)[0];
        assert_eq!(cluster.propose(follower, "a").await, Err(ProposeError::NotLeader));
        assert_eq!(cluster.log(follower).confirm_lead().await, Err(NotLeader));
        assert_eq!(cluster.log(leader).confirm_lead().await, Ok(()));
    });
}

#[test]
fn a_lagging_member_gets_attachments_from_the_leaders_disk() {
    simulate(async {
        let mut cluster = Cluster::of_three(3).await;
        cluster.crash(3);
        let leader = cluster.leader().await;
        let mut positions = Vec::new();
        for n in 0..40 {
            positions.push(cluster.propose(leader, &n.to_string()).await.unwrap());
        }
        for id in 1..=2 {
            cluster.crash(id);
        }
        for id in 1..=3 {
            cluster.restart(id).await;
        }
        cluster.settle().await;
        cluster.crash(3);
        cluster.restart(3).await;
        for (n, position) in positions.iter().enumerate() {
            let Attachment { name, bytes } = attachment(&n.to_string());
            assert_eq!(cluster.log(3).attachment(position.index, &name).unwrap().unwrap(), bytes);
            assert_eq!(
                cluster.log(3).attachment(position.index + 1, &name).unwrap_err().kind(),
                ErrorKind::NotFound
            );
        }
    });
}

#[test]
fn records_up_to_the_limits_are_replicated_and_larger_ones_refused() {
    simulate(async {
        let mut cluster = Cluster::of_three(4).await;
        cluster.crash(3);
        let log = cluster.log(cluster.leader().await).clone();
        let sized = |body, count, each| Record {
            body: vec![1; body].into(),
            attachments: vec![Attachment { name: [2; 32], bytes: vec![3; each].into() }; count],
        };
        for record in [
            sized(MAX_BODY_BYTES + 1, 0, 0),
            sized(0, 2, MAX_ATTACHED_BYTES / 2 + 1),
            sized(0, MAX_ATTACHMENTS + 1, 0),
        ] {
            assert_eq!(log.propose(record).await.await, Err(ProposeError::TooLarge));
        }
        // Together these outgrow both the cache and a message.
        let first = log
            .propose(sized(MAX_BODY_BYTES, MAX_ATTACHMENTS, MAX_ATTACHED_BYTES / MAX_ATTACHMENTS))
            .await;
        log.propose(sized(0, 1, MAX_ATTACHED_BYTES)).await.await.unwrap();
        let index = first.await.unwrap().index;
        cluster.restart(3).await;
        assert_eq!(cluster.settle().await.len(), 2);
        assert_eq!(
            cluster.log(3).attachment(index, &[2; 32]).unwrap().unwrap(),
            Bytes::from(vec![3; 1024])
        );
    });
}

#[test]
fn an_idle_or_stopping_member_records_the_commit_index() {
    simulate(async {
        let cluster = Cluster::of_three(5).await;
        let leader = cluster.leader().await;
        let last = cluster.propose(leader, "a").await.unwrap();
        let read = |id| {
            LogReader::new(cluster.disks[&id].clone())
                .unwrap()
                .map(Result::unwrap)
                .collect::<Vec<_>>()
        };
        cluster.log(leader).shutdown().await;
        assert_eq!(read(leader), cluster.nodes[&leader].recorded.entries());
        assert!(matches!(cluster.log(leader).stopped().await, Error::ShutDown));
        assert_eq!(cluster.propose(leader, "b").await, Err(ProposeError::NotLeader));

        let follower = cluster.others(leader)[0];
        eventually(|| read(follower).into_iter().find(|entry| entry.position == last)).await;
    });
}

#[test]
fn a_restart_goes_on_from_the_machines_state_unless_it_is_from_another_history() {
    simulate(async {
        let mut cluster = Cluster::of_three(6).await;
        let mut other = Cluster::of_three(7).await;
        cluster.propose(cluster.leader().await, "ours").await.unwrap();
        other.propose(other.leader().await, "theirs").await.unwrap();
        cluster.settle().await;
        other.settle().await;
        cluster.log(1).shutdown().await;

        let ours: RecordingMachine = cluster.crash(1);
        let theirs = other.crash(1);
        let store = Store::open(cluster.disks[&1].clone()).unwrap();
        assert!(store.holds(&ours.applied().unwrap()) && !store.holds(&theirs.applied().unwrap()));
        assert!(matches!(cluster.start(1, theirs).await, Err(Error::ForeignState { .. })));
        cluster.start(1, ours).await.unwrap();
        cluster.propose(cluster.leader().await, "more").await.unwrap();
        assert_eq!(cluster.settle().await, ["ours", "more"]);
    });
}

#[test]
fn the_lead_is_handed_to_a_member_that_answers() {
    simulate(async {
        let mut cluster = Cluster::of_three(8).await;
        let leader = cluster.leader().await;
        let [dead, alive] = cluster.others(leader)[..] else { unreachable!() };
        cluster.crash(dead);
        cluster.propose(leader, "a").await.unwrap();
        cluster.log(leader).hand_over().await.unwrap();
        assert_eq!(cluster.leader().await, alive);
        assert_eq!(cluster.log(leader).hand_over().await, Err(ChangeError::NotLeader));

        cluster.crash(leader);
        eventually(|| (!cluster.log(alive).status().quorum).then_some(())).await;
        assert_eq!(cluster.log(alive).hand_over().await, Err(ChangeError::NoSuccessor));
    });
}
