//! Times the rows of a long `squeue` on their way from a leader through an agent to their lines, with
//! threads for hosts, and no TLS, Raft, selection or priorities.

use std::io::{self, BufWriter, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use anyhow::{Result, ensure};
use prost::Message;

use super::commit::connection;
use crate::measure::{median, timed};

const ROUNDS: usize = 50;
const ROWS: u64 = 9000;
const PAGE_ROWS: usize = 256;

/// What the default columns show of a job that waits.
#[derive(Clone, Message)]
struct Row {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, tag = "2")]
    partition: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    user: String,
    #[prost(string, tag = "5")]
    state: String,
    #[prost(uint32, tag = "6")]
    elapsed_s: u32,
    #[prost(uint32, tag = "7")]
    nodes: u32,
    #[prost(string, tag = "8")]
    reason: String,
}

fn row(id: u64) -> Row {
    let [partition, name, user, state, reason] =
        ["general", "queue", "root", "PD", "JobHeldUser"].map(String::from);
    Row { id, partition, name, user, state, elapsed_s: 0, nodes: 1, reason }
}

/// Sends pages, each after its length.
fn send(rows: &[Row], mut agent: TcpStream) -> Result<()> {
    for rows in rows.chunks(PAGE_ROWS) {
        let mut page = Vec::new();
        rows.iter().try_for_each(|row| row.encode_length_delimited(&mut page))?;
        agent.write_all(&[&page.len().to_le_bytes(), &page[..]].concat())?;
    }
    Ok(agent.shutdown(Shutdown::Write)?)
}

/// Returns how many rows it has printed.
fn print(mut agent: TcpStream, out: &mut impl Write) -> Result<u64> {
    let mut length = [0; size_of::<usize>()];
    let mut printed = 0;
    while agent.read_exact(&mut length).is_ok() {
        let mut page = vec![0; usize::from_le_bytes(length)];
        agent.read_exact(&mut page)?;
        let mut rest = &page[..];
        while !rest.is_empty() {
            let Row { id, partition, name, user, state, elapsed_s, nodes, reason } =
                Row::decode_length_delimited(&mut rest)?;
            write!(out, "{id:>18} {partition:>9} {name:>8} {user:>8} {state:>2} ")?;
            writeln!(out, "{:>7}:{:02} {nodes:>6} ({reason})", elapsed_s / 60, elapsed_s % 60)?;
            printed += 1;
        }
    }
    out.flush()?;
    Ok(printed)
}

pub fn run() -> Result<()> {
    let rows = Vec::from_iter((700_001..).take(ROWS as usize).map(row));
    let round = |_| {
        let (leader, mut from_leader) = connection()?;
        let (mut to_command, command) = connection()?;
        timed(|| {
            thread::scope(|scope| {
                scope.spawn(|| send(&rows, leader));
                scope.spawn(move || io::copy(&mut from_leader, &mut to_command));
                let printed = print(command, &mut BufWriter::new(io::sink()))?;
                ensure!(printed == ROWS, "only {printed} rows arrived");
                Ok(())
            })
        })
    };
    let times = (0..ROUNDS).map(round).collect::<Result<_>>()?;
    println!("{ROWS} rows through an agent, and their lines  {:.2?}", median(times));
    Ok(())
}
