//! A display's port on the loopback, and the check of each X client's cookie.
//!
//! It is a TCP port, as under `ssh -X`, because X libraries take a Unix socket to mean that they can
//! share memory and descriptors with the server.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::ops::Range;

use muster_proto::x11::setup::{Greeting, SetupRequest};

use crate::supervisor::sys::PollSet;

const PORT_OF_DISPLAY_0: u16 = 6000;
/// As in Slurm, the numbers begin at 20, which leaves the lower ones to real servers and sshd.
const NUMBERS: Range<u16> = 20..320;
/// The most clients that have yet to show a cookie. Any user can connect, so a further one displaces
/// the oldest, and idle connections keep nobody out.
const STRANGERS: usize = 32;
const REQUEST_BYTES: usize = 1024;

pub struct DisplayListener {
    pub number: u16,
    pub cookie: [u8; 16],
    listeners: Vec<TcpListener>,
    /// Each with as much of its setup request as has come.
    strangers: VecDeque<(TcpStream, Vec<u8>)>,
}

/// An X client whose setup request has been read, and nothing after it.
pub struct XClient {
    pub socket: TcpStream,
    pub greeting: Greeting,
}

impl XClient {
    pub fn refuse(mut self, reason: &str) {
        let _ = self.socket.write(&self.greeting.refusal(reason));
    }
}

impl DisplayListener {
    /// Takes the lowest free number, and makes a cookie.
    pub fn bind() -> io::Result<Self> {
        let mut cookie = [0; 16];
        getrandom::fill(&mut cookie).map_err(|error| io::Error::other(error.to_string()))?;
        for number in NUMBERS {
            match listen(PORT_OF_DISPLAY_0 + number) {
                Ok(listeners) => {
                    return Ok(Self { number, cookie, listeners, strangers: VecDeque::new() });
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!("all {} displays of the node are taken", NUMBERS.len())))
    }

    pub fn register<'w>(&'w self, wait: &mut PollSet<'w>) {
        self.listeners.iter().for_each(|listener| wait.readable(listener));
        self.strangers.iter().for_each(|(socket, _)| wait.readable(socket));
    }

    /// Returns the clients that have now shown the cookie, and refuses those with another.
    pub fn admit(&mut self) -> Vec<XClient> {
        for (socket, _) in self.listeners.iter().filter_map(|listener| listener.accept().ok()) {
            if socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).is_ok() {
                self.strangers.push_back((socket, Vec::new()));
            }
        }
        let mut admitted = Vec::new();
        for (socket, mut bytes) in std::mem::take(&mut self.strangers) {
            let is_open = read_request(&socket, &mut bytes);
            match SetupRequest::parse(&bytes) {
                Ok(SetupRequest { greeting, cookie }) if self.is_cookie(cookie) => {
                    admitted.push(XClient { socket, greeting });
                }
                Ok(SetupRequest { greeting, .. }) => {
                    XClient { socket, greeting }.refuse("this display needs its job's cookie");
                }
                Err(_) if is_open => self.strangers.push_back((socket, bytes)),
                Err(_) => {}
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(STRANGERS));
        admitted
    }

    /// Takes the same time wherever the bytes differ.
    fn is_cookie(&self, shown: &[u8]) -> bool {
        let pairs = self.cookie.iter().zip(shown);
        let difference =
            pairs.fold(0_u8, |all, (own, shown)| std::hint::black_box(all | (own ^ shown)));
        shown.len() == self.cookie.len() && difference == 0
    }
}

/// Binds both addresses of `localhost`. Another user who had the port on either would be sent the
/// cookie.
fn listen(port: u16) -> io::Result<Vec<TcpListener>> {
    let mut listeners = vec![TcpListener::bind((Ipv4Addr::LOCALHOST, port))?];
    match TcpListener::bind((Ipv6Addr::LOCALHOST, port)) {
        Ok(listener) => listeners.push(listener),
        // The node has no IPv6.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)) => {}
        Err(error) => return Err(error),
    }
    listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
    Ok(listeners)
}

/// Reads as much of a setup request as has come. Returns whether more may come.
fn read_request(mut socket: &TcpStream, bytes: &mut Vec<u8>) -> bool {
    let mut buffer = [0; REQUEST_BYTES];
    while let Err(missing) = SetupRequest::parse(bytes) {
        if bytes.len() + missing > REQUEST_BYTES {
            return false;
        }
        match socket.read(&mut buffer[..missing]) {
            Ok(0) => return false,
            Ok(length) => bytes.extend_from_slice(&buffer[..length]),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
    }
    true
}
