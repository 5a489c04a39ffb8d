//! `sacct` against a real controller with a long history, beside one with a tenth of it.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use muster::local::{CONTROLLERS, LOGIN, Launcher};

use crate::history::{self, Shape};
use crate::measure::{median, memory, mib, timed, until};
use crate::rig::Rig;

const ROUNDS: usize = 15;
/// Ten thousand jobs a day.
const PACE: Duration = Duration::from_millis(8640);
const QUESTIONS: [&str; 2] = ["sacct -j 20000", "sacct -u 1007 -S 2027-01-17 -E 2027-01-18"];

pub fn run(jobs: u32) -> Result<()> {
    for jobs in [jobs / 10, jobs] {
        let (rig, name) = (Rig::new()?, CONTROLLERS[0]);
        let (data, launcher) = (rig.site.data(name), Launcher::new(&rig.site));
        fs::remove_dir_all(&data)?;
        let (me, shape) =
            (rig.site.addresses()?[0].member(1), Shape { jobs, batch: 64, pace: PACE });
        tokio::runtime::Runtime::new()?.block_on(history::write(&data, me, shape))?;
        let log: u64 = fs::read_dir(data.join("log"))?
            .flat_map(|it| Some(it.ok()?.metadata().ok()?.len()))
            .sum();
        println!("{jobs} jobs, {} bytes of log each", log / u64::from(jobs));

        launcher.spawn(LOGIN)?;
        // The first start builds the index from the log, and the second is one like any other.
        for start in ["first start", "restart"] {
            let mut controller = launcher.spawn(name)?;
            let took = timed(|| until("an answer", || rig.muster(QUESTIONS[0]).is_ok()))?;
            println!("  {start:44} {took:.1?}");
            for question in QUESTIONS.iter().filter(|_| start == "restart") {
                let times =
                    (0..ROUNDS).map(|_| timed(|| rig.muster(question))).collect::<Result<_>>()?;
                let rows = rig.muster(question)?.lines().count() - 2;
                println!("  {question:44} {:.1?}, {rows} rows", median(times));
            }
            println!("  {:44} {:.0} MiB", "memory", mib(memory(&rig.pid(name)?, "VmRSS")?));
            controller.kill().and_then(|()| controller.wait())?;
        }
    }
    Ok(())
}
