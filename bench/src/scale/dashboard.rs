//! How long `muster web` takes over each of its pages, and how large they are.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};

use super::row;
use crate::cluster::BenchCluster;
use crate::measure::{median, timed};

const ROUNDS: usize = 3;

/// The newest job has the id `last`.
pub fn measure(cluster: &BenchCluster, last: u64) -> Result<()> {
    let mut web = cluster.command("web")?.stdout(Stdio::piped()).spawn()?;
    let measured = pages(&mut web, last);
    web.kill().and_then(|()| web.wait())?;
    measured
}

fn pages(web: &mut Child, last: u64) -> Result<()> {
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
    let job = format!("job?job={last}");
    // The end of the log is replayed anew each time, and a moment that has passed only once.
    let past = format!("?at={:.0}", jiff::Timestamp::now());
    // The audit page is last, since it makes the controllers verify their logs.
    for page in
        ["", "?search=gpu", "schedule", "accounts", &job, "job?job=1", "?at=end", &past, "audit"]
    {
        let mut bytes = 0;
        let times = (0..ROUNDS).map(|_| timed(|| fetch(page).map(|length| bytes = length)));
        let time = median(times.collect::<Result<_>>()?);
        row(&format!("dashboard: /{page}"), format_args!("{time:.0?}, {} KiB", bytes >> 10));
    }
    Ok(())
}
