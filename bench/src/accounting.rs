//! Times `sacct` against a real controller with a long history, and with a tenth of that history.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use muster::local::{CONTROLLERS, DaemonLauncher, LOGIN};

use crate::cluster::BenchCluster;
use crate::history::{self, HistorySize};
use crate::measure::{median, memory, mib, timed, until};

const ROUNDS: usize = 15;
/// Ten thousand jobs a day.
const PACE: Duration = Duration::from_millis(8640);
const QUESTIONS: [&str; 2] = ["sacct -j 20000", "sacct -u 1007 -S 2027-01-17 -E 2027-01-18"];

pub fn run(jobs: u32) -> Result<()> {
    for jobs in [jobs / 10, jobs] {
        let cluster = BenchCluster::new()?;
        let name = CONTROLLERS[0];
        let data = cluster.local.data(name);
        let launcher = DaemonLauncher::new(&cluster.local);
        fs::remove_dir_all(&data)?;
        let me = cluster.local.addresses()?[0].member(1);
        let size = HistorySize { jobs, batch: 64, pace: PACE };
        tokio::runtime::Runtime::new()?.block_on(history::write(&data, me, size))?;
        let log: u64 = fs::read_dir(data.join("log"))?
            .flat_map(|it| Some(it.ok()?.metadata().ok()?.len()))
            .sum();
        println!("{jobs} jobs, {} bytes of log each", log / u64::from(jobs));

        launcher.spawn(LOGIN)?;
        // The first start builds the history index from the log. The second is an ordinary restart.
        for start in ["first start", "restart"] {
            let mut controller = launcher.spawn(name)?;
            let took = timed(|| until("an answer", || cluster.muster(QUESTIONS[0]).is_ok()))?;
            println!("  {start:44} {took:.1?}");
            for question in QUESTIONS.iter().filter(|_| start == "restart") {
                let times = (0..ROUNDS)
                    .map(|_| timed(|| cluster.muster(question)))
                    .collect::<Result<_>>()?;
                let rows = cluster.muster(question)?.lines().count() - 2;
                println!("  {question:44} {:.1?}, {rows} rows", median(times));
            }
            println!("  {:44} {:.0} MiB", "memory", mib(memory(&cluster.pid(name)?, "VmRSS")?));
            for report in ["utilization", "goodput"].iter().filter(|_| start == "restart") {
                let question = format!("sreport cluster {report} start=2020-01-01 end=2099-01-01");
                let took = timed(|| cluster.muster(&question))?;
                println!("  {:44} {took:.1?}", format!("sreport cluster {report}, of all time"));
            }
            controller.kill().and_then(|()| controller.wait())?;
        }
    }
    Ok(())
}
