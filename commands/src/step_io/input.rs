//! The thread that reads standard input and sends it to the nodes, at the pace of the slowest node.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_proto::step_stream::CHUNK_BYTES;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc::Sender;

use super::StepEvent;
use crate::host::terminal;

/// How often a command in the background checks whether it has the terminal again.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// What the end of the input means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnEndOfInput {
    Forward,
    /// The end is not forwarded, since the tasks' input belongs to another command.
    Ignore,
    HangUp,
}

pub fn start(
    file: File,
    nodes: Vec<Sender<Bytes>>,
    end: OnEndOfInput,
    events: Sender<StepEvent>,
) -> Result<(), Exit> {
    let thread = std::thread::Builder::new().spawn(move || pump(file, nodes, end, &events));
    thread.map(drop).map_err(|error| Exit::error(format_args!("cannot start a thread: {error}")))
}

fn pump(
    mut file: File,
    mut nodes: Vec<Sender<Bytes>>,
    end: OnEndOfInput,
    events: &Sender<StepEvent>,
) {
    // With SIGTTIN blocked, a read from the background fails instead of stopping the whole command.
    SigSet::from(Signal::SIGTTIN).thread_block().ok();
    let mut buffer = vec![0; CHUNK_BYTES];
    while !nodes.is_empty() {
        let length =
            match read(&mut file, &mut buffer) {
                Ok(0) | Err(_) if end == OnEndOfInput::HangUp => {
                    return drop(events.blocking_send(StepEvent::HungUp));
                }
                Ok(0) | Err(_) if end == OnEndOfInput::Ignore => return,
                Ok(length) => length,
                // `nohup` leaves standard input open but not readable, which counts as its end.
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => 0,
                Err(error) => {
                    return drop(events.blocking_send(StepEvent::Failed(format!(
                        "cannot read the input: {error}"
                    ))));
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
                poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).ok();
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EIO) && terminal::is_background(&*file) =>
            {
                std::thread::sleep(BACKGROUND_PAUSE);
            }
            result => return result,
        }
    }
}
