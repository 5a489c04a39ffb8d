//! Times `sbatch` with and without a `job_submit.lua` that reads a job, amends it and prints a line.

use anyhow::Result;

use crate::cluster::BenchCluster;
use crate::measure::{median, percentile, timed};

const CONF: &str = include_str!("../../tests/conformance/lua/cluster.conf");
const SCRIPT: &str = include_str!("../../tests/conformance/lua/lua-routing.lua");
/// The two settings take turns, so that a change in the machine's load falls on both.
const ROUNDS: usize = 10;
const JOBS_PER_ROUND: usize = 100;

pub fn run() -> Result<()> {
    let cluster = BenchCluster::new()?;
    cluster.write("job_submit.lua", SCRIPT)?;
    cluster.write("plain.conf", CONF)?;
    cluster.write("lua.conf", &format!("{CONF}JobSubmitPlugins=lua\n"))?;
    cluster.muster("up --conf plain.conf")?;
    let submit = || timed(|| cluster.muster("sbatch -H --wrap true"));
    let (mut plain, mut lua, mut cold) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for (conf, times) in [("plain.conf", &mut plain), ("lua.conf", &mut lua)] {
            cluster.muster(&format!("config apply {conf}"))?;
            let first = submit()?;
            cold.extend((conf == "lua.conf").then_some(first));
            for _ in 0..JOBS_PER_ROUND {
                times.push(submit()?);
            }
        }
    }
    for (what, times) in [("without a filter", &plain), ("with job_submit.lua", &lua)] {
        let [half, most] = [50, 99].map(|percent| percentile(times.clone(), percent));
        println!("sbatch {what:20} median {half:.2?}, 99th percentile {most:.2?}");
    }
    println!("the first, which starts the Lua process: median {:.2?}", median(cold));
    println!("Lua adds {:.2?}", median(lua).saturating_sub(median(plain)));
    Ok(())
}
