//! Times the scheduler in a full cluster, with no I/O, as jobs end and others take their places.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use crate::offline_leader::OfflineLeader;
use crate::workload;

const STARTS: usize = 3000;
/// How many jobs end between two passes.
const ENDS: usize = 100;

pub fn run() -> Result<()> {
    println!("{:>7} {:>9} {:>12} {:>12}", "nodes", "pending", "a pass", "a start");
    for (nodes, pending) in
        [(100, 100_000), (1000, 10_000), (1000, 100_000), (1000, 1_000_000), (10_000, 100_000)]
    {
        let conf =
            workload::conf(nodes).replace("AccountingStorageEnforce=associations,limits\n", "");
        let mut leader = OfflineLeader::new(&conf)?;
        let mut rng = Rng::with_seed(1);
        let mut top_up = |leader: &mut OfflineLeader| {
            while leader.state.job_count() < pending + leader.running() {
                let (user, submit) = workload::job(&mut rng, nodes);
                leader.submit(user, submit)?;
            }
            anyhow::Ok(())
        };
        while top_up(&mut leader).map(|()| leader.schedule())? > 0 {}
        let mut spent = Duration::ZERO;
        let mut starts = 0;
        let mut passes = 0;
        while starts < STARTS {
            leader.end_down_to(leader.running().saturating_sub(ENDS));
            let began = Instant::now();
            starts += leader.schedule();
            spent += began.elapsed();
            passes += 1;
            top_up(&mut leader)?;
        }
        println!(
            "{nodes:>7} {pending:>9} {:>12.1?} {:>12.1?}",
            spent / passes,
            spent / starts as u32
        );
    }
    Ok(())
}
