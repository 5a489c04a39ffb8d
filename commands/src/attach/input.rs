//! The thread that reads standard input and hands it to the nodes, no faster than the slowest takes it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_proto::lane::CHUNK_BYTES;
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc::Sender;

use super::Event;

/// How often a command in the background looks whether it has the terminal.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// What the end of the input means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Forward,
    /// The tasks' input is another command's to end.
    Ignore,
    HangUp,
}

pub fn start(
    file: File,
    nodes: Vec<Sender<Bytes>>,
    end: End,
    events: Sender<Event>,
) -> Result<(), Exit> {
    let thread = std::thread::Builder::new().spawn(move || pump(file, nodes, end, &events));
    thread.map(drop).map_err(|error| Exit::error(format_args!("cannot start a thread: {error}")))
}

fn pump(mut file: File, mut nodes: Vec<Sender<Bytes>>, end: End, events: &Sender<Event>) {
    // A read from the background then fails, where it would have stopped the whole command.
    SigSet::from(Signal::SIGTTIN).thread_block().ok();
    let mut buffer = vec![0; CHUNK_BYTES];
    while !nodes.is_empty() {
        let length = match read(&mut file, &mut buffer) {
            Ok(0) | Err(_) if end == End::HangUp => {
                return drop(events.blocking_send(Event::HungUp));
            }
            Ok(0) | Err(_) if end == End::Ignore => return,
            Ok(length) => length,
            // As `nohup` leaves it: open, but not for reading.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) => 0,
            Err(error) => {
                return drop(
                    events.blocking_send(Event::Failed(format!("cannot read the input: {error}"))),
                );
            }
        };
        let data = Bytes::copy_from_slice(&buffer[..length]);
        nodes.retain(|node| node.blocking_send(data.clone()).is_ok() && length > 0);
    }
}

fn read(file: &mut File, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match file.read(buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(file, PollFlags::IN)], None).ok();
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EIO)
                    && super::terminal::is_background(&*file) =>
            {
                std::thread::sleep(BACKGROUND_PAUSE);
            }
            result => return result,
        }
    }
}
