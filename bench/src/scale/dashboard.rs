//! How long `muster web` takes over each of its pages, and how large they are.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};

use super::row;
use crate::cluster::BenchCluster;
use crate::measure::{median, timed};

const ROUNDS: usize = 3;

/// The newest job has the id `last`. Jobs started and ended at full speed until `busy`.
pub fn measure(cluster: &BenchCluster, last: u64, busy: Timestamp) -> Result<()> {
    let mut web = cluster.command("web")?.stdout(Stdio::piped()).spawn()?;
    let measured = pages(&mut web, last, busy);
    web.kill().and_then(|()| web.wait())?;
    measured
}

fn pages(web: &mut Child, last: u64, busy: Timestamp) -> Result<()> {
    let address = BufReader::new(web.stdout.take().context("no output")?).lines().next();
    let address = address.context("muster web has ended")??;
    let (host, root) =
        address.trim_start_matches("http://").split_once('/').context("no address")?;
    let fetch = |page: &str| {
        let mut stream = TcpStream::connect(host)?;
        let mut answer = String::new();
        write!(stream, "GET /{root}{page} HTTP/1.0\r\nHost: {host}\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.0 200"), "{page}: {answer:.3000}");
        Ok(answer.len())
    };
    let measure = |name: &str, pages: [&str; ROUNDS]| {
        let mut bytes = 0;
        let times = pages.map(|page| timed(|| fetch(page).map(|length| bytes = length)));
        let time = median(times.into_iter().collect::<Result<_>>()?);
        row(&format!("dashboard: {name}"), format_args!("{time:.2?}, {} KiB", bytes >> 10));
        anyhow::Ok(())
    };
    // A moment before the last one is replayed from a landmark, and a later one from the last.
    let at = |seconds| format!("?at={:.0}", busy + SignedDuration::from_secs(seconds));
    let [back, on] = [[-4, -5, -6], [-5, -4, -3]].map(|seconds| seconds.map(at));
    measure("a new moment", back.each_ref().map(String::as_str))?;
    measure("a second later", on.each_ref().map(String::as_str))?;
    let job = format!("job?job={last}");
    // The audit page is last, since it makes the controllers verify their logs.
    for page in ["", "?search=gpu", "schedule", "accounts", &job, "job?job=1", "audit"] {
        measure(&format!("/{page}"), [page; ROUNDS])?;
    }
    Ok(())
}
