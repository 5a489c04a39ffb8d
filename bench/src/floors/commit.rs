//! Times the hops and syncs of one command, with threads for hosts, and no TLS, Raft or scheduler.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::measure::{median, timed};

const ROUNDS: usize = 300;
/// Lets the slower follower finish, as it does between two commands.
pub(super) const PAUSE: Duration = Duration::from_millis(3);

/// About the size of a job with its script.
type Record = [u8; 1024];

/// Returns the two ends of a new connection.
pub(super) fn connection() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok((near, far))
}

/// Starts a host that does `work` on each record and then answers, and returns a connection to it.
fn host(mut work: impl FnMut(&Record) -> io::Result<()> + Send + 'static) -> io::Result<TcpStream> {
    let (near, mut far) = connection()?;
    thread::spawn(move || -> io::Result<()> {
        let mut record: Record = [0; _];
        loop {
            far.read_exact(&mut record)?;
            work(&record)?;
            far.write_all(&[0])?;
        }
    });
    Ok(near)
}

pub(super) fn call(host: &mut TcpStream, record: &Record) -> io::Result<()> {
    host.write_all(record)?;
    host.read_exact(&mut [0])
}

fn new_log() -> io::Result<impl FnMut(&Record) -> io::Result<()>> {
    let mut file = tempfile::tempfile()?;
    Ok(move |record: &Record| file.write_all(record).and_then(|()| file.sync_data()))
}

/// Starts a leader, which answers once it and either follower have synced the record.
fn leader() -> io::Result<TcpStream> {
    let mut followers = [host(new_log()?)?, host(new_log()?)?];
    let (sender, synced) = mpsc::channel();
    for follower in &followers {
        let (answers, sender) = (io::BufReader::new(follower.try_clone()?), sender.clone());
        thread::spawn(move || (1..).zip(answers.bytes()).try_for_each(|(n, _)| sender.send(n)));
    }
    let mut append = new_log()?;
    let mut appended = 0;
    host(move |record| {
        followers.iter_mut().try_for_each(|follower| follower.write_all(record))?;
        append(record)?;
        appended += 1;
        synced
            .iter()
            .find(|&count| count == appended)
            .map(drop)
            .ok_or(io::ErrorKind::BrokenPipe.into())
    })
}

/// Starts an agent that passes each record to a leader.
pub(super) fn relayed_log() -> io::Result<TcpStream> {
    let mut leader = leader()?;
    host(move |record| call(&mut leader, record))
}

pub fn run() -> Result<()> {
    let mut agent = relayed_log()?;
    let mut starts = Vec::new();
    let mut commits = Vec::new();
    for _ in 0..ROUNDS {
        starts.push(timed(|| Ok(Command::new("true").status()?))?);
        commits.push(timed(|| Ok(call(&mut agent, &[1; _])?))?);
        thread::sleep(PAUSE);
    }
    println!("a process that does nothing  {:.2?}", median(starts));
    println!("a record through an agent    {:.2?}", median(commits));
    Ok(())
}
