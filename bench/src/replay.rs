//! Compares a replay with just reading and hashing the same files, and `muster at` on a long log with a
//! short one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use muster_core::index::IndexedFacts;
use muster_proto::v1::Batch;
use muster_raft::{LogReader, Member};
use prost::Message;

use crate::history::{self, HistorySize};
use crate::measure::{median, timed};

const ROUNDS: usize = 5;
const MOMENTS: u64 = 20;

struct SampleLog {
    log: PathBuf,
    cache: PathBuf,
}

pub fn run(folder: &Path, jobs: u32, batch: u32) -> Result<()> {
    let [short, long] = [jobs / 10, jobs].map(|jobs| SampleLog::new(folder, jobs, batch));
    let short = short?;
    let long = long?;

    let events = long.figure("events")?;
    let bytes = long.hash()?;
    let mut replays = Vec::new();
    let mut readings = Vec::new();
    for _ in 0..ROUNDS {
        readings.push(timed(|| long.hash())?);
        replays.push(timed(|| long.muster("log verify"))?);
    }
    let replay = median(replays);
    let reading = median(readings);
    println!("{jobs} jobs, {events} events, {} MiB", bytes >> 20);
    let (decoding, folding) = long.fold()?;
    println!("decoding alone       {decoding:>9.2?}");
    println!("folding alone        {folding:>9.2?}");
    println!("reading and hashing  {reading:>9.2?}");
    println!(
        "log verify           {replay:>9.2?}  {:.1} times that",
        replay.div_duration_f64(reading)
    );
    println!("events a second      {:>9.0}", events as f64 / replay.as_secs_f64());

    for sample in [&short, &long] {
        let _ = fs::remove_dir_all(&sample.cache);
    }
    let [_, indexing] = [&short, &long].map(|sample| timed(|| sample.muster("at end squeue")));
    println!("first at             {:>9.2?}", indexing?);
    let lasts = [short.figure("head")?, long.figure("head")?];
    for command in ["squeue", "sinfo", "sacct -S now-10minutes", "sacct -j 500"] {
        let mut times = [Vec::new(), Vec::new()];
        for step in 1..=MOMENTS {
            for ((sample, last), times) in [&short, &long].into_iter().zip(lasts).zip(&mut times) {
                times.push(timed(|| {
                    sample.muster(&format!("at #{} {command}", last * step / MOMENTS))
                })?);
            }
        }
        let [short, long] = times.map(median);
        let ratio = long.div_duration_f64(short);
        println!(
            "at {command:23} {long:>8.1?}  {ratio:.2} times the {short:.1?} of a tenth of the jobs"
        );
    }
    Ok(())
}

impl SampleLog {
    fn new(folder: &Path, jobs: u32, batch: u32) -> Result<Self> {
        let data = folder.join(format!("{jobs}-by-{batch}"));
        if !data.exists() {
            eprintln!("writing a log of {jobs} jobs");
            let me = Member { id: 1, name: "ctl".into(), address: String::new() };
            let size = HistorySize { jobs, batch, pace: Duration::from_millis(100) };
            tokio::runtime::Runtime::new()?.block_on(history::write(&data, me, size))?;
        }
        Ok(Self { log: data.join("log"), cache: data.join("cache") })
    }

    /// Runs the `muster` that is beside this program, on this log.
    fn muster(&self, line: &str) -> Result<String> {
        let words = Vec::from_iter(line.split(' '));
        let (verb, rest) = words.split_at(if words[0] == "log" { 2 } else { 1 });
        let binary = crate::cluster::binary()?;
        let mut command = Command::new(&binary);
        command
            .args(verb)
            .arg("--from")
            .arg(&self.log)
            .args(rest)
            .env("XDG_CACHE_HOME", &self.cache);
        let ran = command.output().with_context(|| binary.display().to_string())?;
        ensure!(ran.status.success(), "muster {line}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(String::from_utf8(ran.stdout)?)
    }

    /// The number on one line of what `verify` prints.
    fn figure(&self, name: &str) -> Result<u64> {
        let said = self.muster("log verify")?;
        let word = said.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        Ok(word.context("verify has no such line")?.trim_start_matches('#').parse()?)
    }

    /// Times the decoding of all batches, and their application with no checks.
    fn fold(&self) -> Result<(Duration, Duration)> {
        let mut state = IndexedFacts::default();
        let (mut decoding, mut folding) = <(Duration, Duration)>::default();
        for entry in LogReader::folder(&self.log)? {
            let entry = entry?;
            let Some(body) = entry.body else { continue };
            let began = Instant::now();
            let batch = Batch::decode(body)?;
            decoding += began.elapsed();
            folding += timed(|| Ok(state.apply(&batch, entry.position.term)?))?;
        }
        Ok((decoding, folding))
    }

    /// Reads and hashes the log's files, and returns their total size.
    fn hash(&self) -> Result<u64> {
        let mut hasher = blake3::Hasher::new();
        for file in fs::read_dir(&self.log)? {
            hasher.update_reader(File::open(file?.path())?)?;
        }
        std::hint::black_box(hasher.finalize());
        Ok(hasher.count())
    }
}
