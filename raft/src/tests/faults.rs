//! A cluster under faults. The times here are simulated, so they do not depend on the machine.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};

use super::cluster::{Cluster, RunningMember, eventually, simulate};
use super::{attachment, record};
use crate::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_failover_takes_one_election_even_when_votes_are_slow_to_sync() {
    for seed in 0..40 {
        simulate(async {
            let mut cluster = Cluster::of_three(seed).await;
            let old = cluster.leader().await;
            let term = cluster.propose(old, "before").await.unwrap().term;
            cluster.disks.values().for_each(|disk| disk.set_slow(Duration::from_millis(30)));
            let others = cluster.others(old);
            cluster.crash(old);
            let new = cluster.leader_among(&others).await;
            assert_eq!(cluster.log(new).status().term, term + 1, "seed {seed}");
        });
    }
}

#[test]
fn a_dead_or_frozen_leader_is_replaced_within_a_second_and_disturbs_nobody_on_return() {
    for seed in 0..20 {
        simulate(async {
            let mut cluster = Cluster::of_three(seed).await;
            let frozen = seed % 2 == 0;
            let old = cluster.leader().await;
            cluster.propose(old, "before").await.unwrap();
            let began = Instant::now();
            let others = cluster.others(old);
            if frozen {
                cluster.nodes[&old].host.pause()
            } else {
                drop(cluster.crash(old))
            }
            let new = cluster.leader_among(&others).await;
            let term = cluster.propose(new, "after").await.unwrap().term;
            assert!(began.elapsed() < SECOND, "seed {seed}: {:?}", began.elapsed());

            if frozen {
                cluster.nodes[&old].host.resume()
            } else {
                cluster.restart(old).await
            }
            sleep(2 * SECOND).await;
            assert_eq!(cluster.settle().await, ["before", "after"]);
            assert_eq!(
                (cluster.leader().await, cluster.log(old).status().term),
                (new, term),
                "seed {seed}"
            );
        });
    }
}

#[test]
fn a_leader_whose_process_ends_is_replaced_by_one_election_before_any_timer() {
    for seed in 0..40 {
        simulate(async {
            let mut cluster = Cluster::of_three(seed).await;
            let old = cluster.leader().await;
            let others = cluster.others(old);
            let term = cluster.propose(old, "before").await.unwrap().term;
            // One follower may then lack the last entry, and cannot win.
            let log = cluster.log(old).clone();
            drop(log.propose(record("perhaps")).await);
            sleep(Duration::from_millis(seed % 4)).await;
            let began = Instant::now();
            cluster.kill(old);
            let new = cluster.leader_among(&others).await;
            assert_eq!(cluster.propose(new, "after").await.unwrap().term, term + 1, "seed {seed}");
            assert!(
                began.elapsed() < timing::LEASE - timing::HEARTBEAT / 2,
                "seed {seed}: {:?}",
                began.elapsed()
            );
        });
    }
}

#[test]
fn a_follower_that_was_once_refused_stands_by_its_leader_again() {
    simulate(async {
        let cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let term = cluster.propose(leader, "a").await.unwrap().term;
        for follower in cluster.others(leader) {
            cluster.reject_between(Some([leader, follower]));
            sleep(Duration::from_secs(2)).await;
            cluster.reject_between(None);
            sleep(Duration::from_secs(2)).await;
        }
        assert_eq!(cluster.log(leader).status().term, term);
    });
}

#[test]
fn a_hundred_resets_of_a_live_leaders_connections_cause_no_election() {
    simulate(async {
        let cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let term = cluster.log(leader).status().term;
        for nth in 0..100 {
            sleep(Duration::from_millis(nth * 3)).await;
            cluster.reset_connections();
        }
        assert_eq!(cluster.propose(leader, "a").await.unwrap().term, term);
    });
}

#[test]
fn damage_under_a_manifest_stops_the_member_after_its_start_and_then_keeps_it_from_starting() {
    simulate(async {
        let mut cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let victim = cluster.others(leader)[0];
        let disk = cluster.disks[&victim].clone();
        while !disk.files().contains(&"manifests/0000000006".into()) {
            cluster.propose(leader, "a").await.unwrap();
        }
        cluster.settle().await;
        let recorded = cluster.crash(victim);
        // As it starts, openraft reads a few entries from the first half of the log.
        let segment = disk.open("log/0000000005.log", Access::Write).unwrap();
        segment.write(segment.size().unwrap() / 2, b"damage").unwrap();

        cluster.start(victim, recorded.clone()).await.unwrap();
        let cause = cluster.log(victim).stopped().await.to_string();
        assert!(cause.contains("log/0000000005.log") && cause.contains("checksum"), "{cause}");
        cluster.crash(victim);
        assert_eq!(cluster.start(victim, recorded).await.unwrap_err().to_string(), cause);
    });
}

#[test]
fn members_80_ms_apart_serve_reads_and_elect_within_a_second() {
    for seed in 0..20 {
        simulate(async {
            let mut cluster = Cluster::of_three(seed).await;
            cluster.set_round_trip(Duration::from_millis(80));
            let old = cluster.leader().await;
            let term = cluster.propose(old, "before").await.unwrap().term;
            for _ in 0..20 {
                sleep(Duration::from_millis(37)).await;
                cluster.log(old).confirm_lead().await.unwrap();
            }
            let began = Instant::now();
            let others = cluster.others(old);
            cluster.crash(old);
            let leads = |id: &u64| cluster.log(*id).status().role == MemberRole::Leader;
            let new = eventually(|| others.iter().copied().find(leads)).await;
            assert!(began.elapsed() < SECOND, "seed {seed}: {:?}", began.elapsed());
            assert_eq!(cluster.leader_among(&others).await, new);
            assert_eq!(cluster.propose(new, "after").await.unwrap().term, term + 1, "seed {seed}");
        });
    }
}

#[test]
fn a_follower_that_was_cut_off_causes_no_election() {
    simulate(async {
        let cluster = Cluster::of_three(1).await;
        let leader = cluster.leader().await;
        let term = cluster.log(leader).status().term;
        cluster.isolate(&cluster.others(leader)[..1]);
        sleep(5 * SECOND).await;
        cluster.isolate(&[]);
        sleep(3 * SECOND).await;
        assert_eq!(cluster.propose(leader, "a").await.unwrap().term, term);
    });
}

#[test]
fn a_cut_off_leaders_tail_is_discarded() {
    simulate(async {
        let mut cluster = Cluster::of_three(2).await;
        let old = cluster.leader().await;
        cluster.propose(old, "kept").await.unwrap();
        cluster.isolate(&[old]);
        let mut doomed = Vec::new();
        for _ in 0..30 {
            doomed.push(cluster.log(old).propose(record("doomed")).await);
        }
        assert_eq!(cluster.log(old).confirm_lead().await, Err(NotLeader));
        let new = cluster.leader_among(&cluster.others(old)).await;
        let position = cluster.propose(new, "new").await.unwrap();
        cluster.isolate(&[]);
        for proposal in doomed {
            assert_eq!(proposal.await, Err(ProposeError::Lost));
        }
        assert_eq!(cluster.settle().await, ["kept", "new"]);

        cluster.crash(old);
        cluster.restart(old).await;
        assert_eq!(cluster.settle().await, ["kept", "new"]);
        assert!(cluster.log(old).attachment(position.index, &attachment("doomed").name).is_err());
    });
}

#[test]
fn slow_disks_refuse_no_write_cause_no_election_and_allow_one() {
    for (seed, millis) in [200, 200, 200, 200, 400, 400].into_iter().enumerate() {
        simulate(async {
            let mut cluster = Cluster::of_three(seed as u64).await;
            cluster.disks.values().for_each(|disk| disk.set_slow(Duration::from_millis(millis)));
            let leader = cluster.leader().await;
            let term = cluster.log(leader).status().term;
            let mut proposals = Vec::new();
            for _ in 0..100 {
                proposals.push(cluster.log(leader).propose(record("a")).await);
                cluster.log(leader).confirm_lead().await.unwrap();
                sleep(Duration::from_millis(37)).await;
            }
            for proposal in proposals {
                assert_eq!(proposal.await.unwrap().term, term);
            }
            cluster.crash(leader);
            assert!(
                cluster.propose(cluster.leader().await, "b").await.unwrap().term <= term + 3,
                "seed {seed}"
            );
        });
    }
}

#[test]
fn a_slow_machine_holds_up_neither_heartbeats_nor_commits() {
    simulate(async {
        let cluster = Cluster::of_three(3).await;
        let log = cluster.log(cluster.leader().await);
        let before = log.status();
        let slow = log.propose(record("slow")).await;
        // More commits than any of openraft's queues for a machine would hold.
        for n in 1..=1100 {
            drop(log.propose(Record::default()).await);
            eventually(|| (log.status().committed > before.committed + n).then_some(())).await;
        }
        assert_eq!(log.status().applied, before.applied);
        slow.await.unwrap();
        assert_eq!(cluster.settle().await.len(), 1101);
        assert_eq!(log.status().term, before.term);
    });
}

#[test]
fn proposals_wait_for_a_leaders_disk_that_is_far_behind() {
    simulate(async {
        let cluster = Cluster::of_three(8).await;
        let leader = cluster.leader().await;
        cluster.disks[&leader].set_slow(30 * SECOND);
        let attachments =
            vec![Attachment { name: [0; 32], bytes: vec![0; MAX_ATTACHED_BYTES].into() }];
        for _ in 0..4 {
            let record = Record { attachments: attachments.clone(), ..Record::default() };
            cluster.log(leader).propose(record).await.await.unwrap();
        }
        assert!(timeout(SECOND, cluster.log(leader).propose(record("a"))).await.is_err());
        cluster.disks[&leader].set_slow(Duration::ZERO);
        cluster.propose(leader, "b").await.unwrap();
    });
}

#[test]
fn a_full_leader_gives_way_and_recovers() {
    simulate(async {
        let cluster = Cluster::of_three(4).await;
        let full = cluster.leader().await;
        cluster.disks[&full].set_full(true);
        cluster.propose(full, "on the others").await.unwrap();
        eventually(|| cluster.log(full).status().disk_full.then_some(())).await;
        assert_eq!(cluster.propose(full, "refused").await, Err(ProposeError::DiskFull));

        let leader = cluster.leader_among(&cluster.others(full)).await;
        let term = cluster.propose(leader, "meanwhile").await.unwrap().term;
        eventually(|| cluster.log(full).status().leader.filter(|known| known.id == leader)).await;
        sleep(3 * SECOND).await;
        cluster.disks[&full].set_full(false);
        assert_eq!(cluster.settle().await, ["on the others", "meanwhile"]);
        let status = cluster.log(full).status();
        assert_eq!((status.disk_full, status.term), (false, term));
    });
}

#[test]
fn with_no_quorum_of_disks_writes_are_refused_and_reads_go_on() {
    for leader_too in [false, true] {
        simulate(async {
            let cluster = Cluster::of_three(5).await;
            let leader = cluster.leader().await;
            cluster.disks.iter().for_each(|(&id, disk)| disk.set_full(id != leader || leader_too));
            let waiting = cluster.log(leader).propose(record("waits for room")).await;
            sleep(3 * SECOND).await;
            assert_eq!(cluster.propose(leader, "refused").await, Err(ProposeError::DiskFull));
            cluster.log(leader).confirm_lead().await.unwrap();

            cluster.disks.values().for_each(|disk| disk.set_full(false));
            // The leader may be the last to find room, and hand over meanwhile.
            assert!(matches!(waiting.await, Ok(_) | Err(ProposeError::Lost)));
            sleep(SECOND).await;
            assert_eq!(cluster.settle().await, ["waits for room"]);
        });
    }
}

#[test]
fn any_other_failure_stops_the_replica() {
    simulate(async {
        let cluster = Cluster::of_three(6).await;
        let broken = cluster.leader().await;
        cluster.disks[&broken].fail_after(Some(0));
        drop(cluster.log(broken).propose(record("a")).await);
        assert!(cluster.log(broken).stopped().await.to_string().ends_with("the disk has failed"));
        assert_eq!(cluster.log(broken).status().role, MemberRole::Follower);

        let leader = cluster.leader_among(&cluster.others(broken)).await;
        assert_eq!(cluster.propose(leader, "poison").await, Err(ProposeError::Lost));
        assert!(matches!(cluster.log(leader).stopped().await, Error::Apply { .. }));
        cluster.log(leader).shutdown().await;
    });
}

#[test]
fn a_damaged_attachment_stops_the_replica_that_reads_it() {
    simulate(async {
        let mut cluster = Cluster::of_three(7).await;
        let leader = cluster.leader().await;
        let index = cluster.propose(leader, "a").await.unwrap().index;
        cluster.log(leader).shutdown().await;
        cluster.crash(leader);
        let (pack, _) = cluster.disks[&leader].flip_bit("attachments/").unwrap();
        cluster.restart(leader).await;
        assert!(cluster.log(leader).attachment(index, &attachment("a").name).is_err());
        assert!(
            cluster
                .log(leader)
                .stopped()
                .await
                .to_string()
                .starts_with(&format!("{pack} is damaged at offset"))
        );
    });
}

/// Proposes through a storm of faults, checks that nothing acknowledged is lost, and returns a
/// trace of the run.
async fn storm(seed: u64) -> blake3::Hash {
    let mut cluster = Cluster::of_three(seed).await;
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut proposals = Vec::new();
    for step in 0..150 {
        let id = rng.random_range(1..=3);
        match (rng.random_range(0..30), cluster.nodes.contains_key(&id)) {
            (0..10, false) => cluster.restart(id).await,
            (0, true) => drop(cluster.crash(id)),
            (1, _) => cluster.isolate(&[id]),
            (2..4, _) => cluster.isolate(&[]),
            (4, true) => cluster.nodes[&id].host.pause(),
            (5..10, true) => cluster.nodes[&id].host.resume(),
            (10..15, _) => cluster.disks[&id].set_full(rng.random_ratio(1, 5)),
            (15, _) => cluster.disks[&id].set_slow(Duration::from_millis(rng.random_range(0..60))),
            _ => {}
        }
        for RunningMember { host, log, .. } in cluster.nodes.values() {
            let log = log.clone();
            let record = record(&step.to_string());
            proposals.push((step, host.spawn(async move { log.propose(record).await.await })));
        }
        sleep(Duration::from_millis(rng.random_range(0..100))).await;
    }

    cluster.isolate(&[]);
    for id in 1..=3 {
        cluster.disks[&id].set_full(false);
        match cluster.nodes.get(&id) {
            Some(node) => node.host.resume(),
            None => cluster.restart(id).await,
        }
    }
    sleep(5 * SECOND).await;
    cluster.settle().await;
    let history = cluster.nodes[&1].recorded.entries();
    let mut acknowledged = 0;
    for (step, proposal) in proposals {
        if let Ok(Ok(position)) = proposal.await {
            acknowledged += 1;
            let Attachment { name, bytes } = attachment(&step.to_string());
            assert_eq!(history[position.index as usize].position, position, "seed {seed}");
            assert_eq!(cluster.log(1).attachment(position.index, &name).unwrap().unwrap(), bytes);
        }
    }
    assert!(acknowledged > 0, "seed {seed}: the storm let nothing through");
    cluster.trace()
}

#[test]
fn nothing_acknowledged_is_lost_in_a_storm_of_faults() {
    (0..10).for_each(|seed| _ = simulate(storm(seed)));
}

#[test]
fn one_seed_gives_one_run() {
    let run =
        |seeds: std::ops::Range<u64>| seeds.map(|seed| simulate(storm(seed))).collect::<Vec<_>>();
    let first = run(100..103);
    assert_eq!(first, run(100..103));
    assert_ne!(first[0], first[1]);
}
