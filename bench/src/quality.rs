//! One generated month under `muster whatif`'s engine, beside EASY backfill as Lifka and then Mu'alem and
//! Feitelson describe it: only the first waiting job has a reservation.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use muster_core::whatif::{SwfTrace, rerun};
use muster_slurm::config;
use muster_slurm::syntax::duration::padded;
use muster_slurm::units::Time;

const NODES: u64 = 64;
const CPUS: u64 = NODES * 32;
const MONTH_S: u64 = 30 * 86_400;
const LOAD: f64 = 0.95;
const WIDE: u64 = CPUS / 4;

/// Times are in seconds.
#[derive(Clone, Copy)]
struct TraceJob {
    submitted: u64,
    cpus: u64,
    ran: u64,
    limit: u64,
}

/// Widths are powers of two, run times go from a minute to 12 hours, and limits are up to four times too long.
fn month(rng: &mut Rng) -> Vec<TraceJob> {
    let mut jobs = Vec::new();
    let mut work = 0;
    while (work as f64) < LOAD * (CPUS * MONTH_S) as f64 {
        let cpus = 1 << if rng.u32(..100) < 3 { rng.u32(9..=10) } else { rng.u32(..9) };
        let ran = (60.0 * 720_f64.powf(rng.f64())) as u64;
        let limit = ((ran as f64 * (1.0 + 3.0 * rng.f64())) as u64).next_multiple_of(900);
        jobs.push(TraceJob { submitted: rng.u64(..MONTH_S), cpus, ran, limit });
        work += cpus * ran;
    }
    jobs.sort_by_key(|job| job.submitted);
    jobs
}

/// Schedules the jobs with EASY backfill, and returns their start times.
fn easy(jobs: &[TraceJob]) -> Vec<u64> {
    let mut starts = vec![0; jobs.len()];
    let mut next = 0;
    let mut queue = VecDeque::new();
    let mut running = Vec::<usize>::new();
    loop {
        let ends = running.iter().map(|&it| starts[it] + jobs[it].ran);
        let Some(now) = ends.chain(jobs.get(next).map(|job| job.submitted)).min() else {
            return starts;
        };
        running.retain(|&it| starts[it] + jobs[it].ran > now);
        let arrived = jobs.partition_point(|job| job.submitted <= now);
        queue.extend(std::mem::replace(&mut next, arrived)..arrived);

        let mut free = CPUS - running.iter().map(|&it| jobs[it].cpus).sum::<u64>();
        // When the first job that does not fit will start, and the CPUs that it will leave then.
        let mut shadow: Option<(u64, u64)> = None;
        queue.retain(|&index: &usize| {
            let TraceJob { cpus, limit, .. } = jobs[index];
            match &mut shadow {
                None if cpus > free => {
                    running.sort_by_key(|&it| starts[it] + jobs[it].limit);
                    let mut then = free;
                    shadow = running.iter().find_map(|&other| {
                        then += jobs[other].cpus;
                        Some((starts[other] + jobs[other].limit, then.checked_sub(cpus)?))
                    });
                    return true;
                }
                _ if cpus > free => return true,
                Some((time, extra)) if now + limit > *time && cpus > *extra => return true,
                Some((time, extra)) if now + limit > *time => *extra -= cpus,
                _ => {}
            }
            starts[index] = now;
            free -= cpus;
            running.push(index);
            false
        });
    }
}

pub fn run(seed: u64) -> Result<()> {
    let jobs = month(&mut Rng::with_seed(seed));
    let conf = |setting: &str| {
        let text = format!(
            "{setting}\nNodeName=n[1-{NODES}] CPUs=32 RealMemory=1000\n\
             PartitionName=main Nodes=ALL Default=YES"
        );
        config::parse_alone("slurm.conf", &text).map(|parsed| parsed.config)
    };
    // The trace records EASY's schedule as what happened, and has the wide jobs in a group of their own.
    let mut trace = SwfTrace::default();
    for (TraceJob { submitted, cpus, ran, limit }, start) in jobs.iter().zip(easy(&jobs)) {
        let waited = start - submitted;
        let group = u8::from(*cpus >= WIDE);
        let line = format!(
            "0 {submitted} {waited} {ran} {cpus} -1 -1 -1 {limit} -1 1 {group} {group} -1 -1 -1 -1 -1"
        );
        trace.add_line(&line).map_err(anyhow::Error::msg)?;
    }
    let workload = trace.finish(&conf("")?);
    let under = |setting| anyhow::Ok(rerun(&workload, Some(conf(setting)?), || {})?.schedule);
    println!(
        "{} jobs on {CPUS} CPUs\n{:20} {:>11} {:>12} {:>18}",
        jobs.len(),
        "",
        "utilisation",
        "mean wait",
        "longest wide wait"
    );
    let fifo = under("SchedulerType=sched/builtin")?;
    let backfill = under("")?;
    let protecting_one = under("SchedulerParameters=bf_job_part_count_reserve=1")?;
    let easy = &workload.happened;
    for (name, schedule) in [
        ("first in, first out", &fifo),
        ("Muster's backfill", &backfill),
        ("the same, booking 1", &protecting_one),
        ("EASY", easy),
    ] {
        let figures =
            schedule.figures(easy, easy, (Time(0), Time(0) + Duration::from_secs(MONTH_S)));
        let time =
            |time: Option<Duration>| time.map(|it| padded(it.as_secs())).context("no job started");
        let busy = figures.utilisation[0].unwrap_or(0) as f64 / 10.0;
        let mean = time(figures.waits.mean())?;
        let wide = time(figures.by_account["group1"].percentile(100))?;
        println!("{name:20} {busy:>10.1}% {mean:>12} {wide:>18}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn easy_lets_a_job_pass_only_if_the_first_in_line_is_not_delayed() {
        let job = |(cpus, ran)| TraceJob { submitted: 0, cpus, ran, limit: ran };
        let jobs = [(CPUS - 8, 100), (CPUS - 2, 10), (4, 500), (4, 100), (2, 500), (1, 500)];
        assert_eq!(easy(&jobs.map(job)), [0, 100, 110, 0, 0, 110]);
    }
}
