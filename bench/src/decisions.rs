//! What the scheduler's decisions cost in a full cluster, with no I/O: jobs end, and others take their places.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use crate::author::Author;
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
        let (mut author, mut rng) = (Author::new(&conf)?, Rng::with_seed(1));
        let mut top_up = |author: &mut Author| {
            while author.state.job_count() < pending + author.running() {
                let (user, submit) = workload::job(&mut rng);
                author.submit(user, submit)?;
            }
            anyhow::Ok(())
        };
        while top_up(&mut author).map(|()| author.schedule())? > 0 {}
        let (mut spent, mut starts, mut passes) = (Duration::ZERO, 0, 0);
        while starts < STARTS {
            author.end_down_to(author.running().saturating_sub(ENDS));
            let began = Instant::now();
            starts += author.schedule();
            spent += began.elapsed();
            passes += 1;
            top_up(&mut author)?;
        }
        println!(
            "{nodes:>7} {pending:>9} {:>12.1?} {:>12.1?}",
            spent / passes,
            spent / starts as u32
        );
    }
    Ok(())
}
