//! Erased bytes leave every file, and the log goes on without them.

use std::collections::BTreeSet;

use super::cluster::{Cluster, simulate};
use super::{attachment, member, record};
use crate::{Access, Disk, Erasure, MemoryDisk, Position};

fn holds(disk: &MemoryDisk, text: &str) -> bool {
    disk.files().iter().any(|path| {
        let file = disk.open(path, Access::Read).unwrap();
        let mut bytes = vec![0; file.size().unwrap() as usize];
        file.read(0, &mut bytes).unwrap();
        let secret = attachment(text).bytes;
        bytes.windows(secret.len()).any(|window| secret == window)
    })
}

fn erasure(text: &str, carrier: Position, before: Position) -> Erasure {
    let names = [(attachment(text).name, before.index)].into();
    let carriers = BTreeSet::from([carrier.index]);
    Erasure { names, carriers }
}

#[test]
fn only_earlier_copies_go_and_a_new_member_gets_only_their_names() {
    simulate(async {
        let mut cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let first = cluster.propose(leader, "a").await.unwrap();
        let order = cluster.propose(leader, "b").await.unwrap();
        for id in 1..=3 {
            cluster.log(id).erase(erasure("a", first, order)).await.unwrap();
            assert!(!holds(&cluster.disks[&id], "a") && holds(&cluster.disks[&id], "b"));
        }
        let again = cluster.propose(leader, "a").await.unwrap();
        cluster.log(leader).erase(erasure("a", first, order)).await.unwrap();

        cluster.add(member(4), None).await;
        cluster.log(leader).admit(member(4)).await.unwrap();
        assert_eq!(cluster.settle().await, ["a", "b", "a"]);
        cluster.crash(4);
        cluster.restart(4).await;
        cluster.settle().await;
        let secret = attachment("a");
        for id in [leader, 4] {
            let copy =
                async |at: Position| cluster.log(id).attachment(at.index, &secret.name).unwrap();
            assert_eq!((copy(first).await, copy(again).await), (None, Some(secret.bytes.clone())));
        }
    });
}

#[test]
fn what_a_discarded_entry_carried_goes_with_the_next_erasure() {
    simulate(async {
        let cluster = Cluster::of_three(2).await;
        let old = cluster.leader().await;
        let first = cluster.propose(old, "a").await.unwrap();
        cluster.isolate(&[old]);
        let doomed = cluster.log(old).propose(record("doomed")).await;
        let new = cluster.leader_among(&cluster.others(old)).await;
        let order = cluster.propose(new, "b").await.unwrap();
        cluster.isolate(&[]);
        assert!(doomed.await.is_err());
        cluster.settle().await;
        assert!(holds(&cluster.disks[&old], "doomed"));
        cluster.log(old).erase(erasure("a", first, order)).await.unwrap();
        assert_eq!(
            ["a", "doomed", "b"].map(|it| holds(&cluster.disks[&old], it)),
            [false, false, true]
        );
    });
}

#[test]
fn erasures_that_are_done_together_each_spare_later_copies() {
    simulate(async {
        let cluster = Cluster::of_three(3).await;
        let leader = cluster.leader().await;
        let mut entries = Vec::new();
        for text in ["a", "b", "a", "c"] {
            entries.push((cluster.propose(leader, text).await.unwrap().index, attachment(text)));
        }
        let names = [(entries[0].1.name, entries[1].0), (entries[1].1.name, entries[3].0)].into();
        let carriers = entries.iter().map(|(index, _)| *index).collect();
        cluster.log(leader).erase(Erasure { names, carriers }).await.unwrap();
        let mut kept = Vec::new();
        for (index, secret) in entries {
            kept.push(cluster.log(leader).attachment(index, &secret.name).unwrap().is_some());
        }
        assert_eq!(kept, [false, false, true, true]);
    });
}
