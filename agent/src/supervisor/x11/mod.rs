//! The node's end of `--x11`: a job's displays, each joined to its *forwarder*, an `srun` or `salloc`.
//!
//! A forwarder attaches to the job's supervisor as a client does to a step's, in a call of its own. So
//! X traffic never holds up a step's output. `listener` admits the X clients that show the display's
//! cookie, and `cookie_file` gives that cookie to the job's owner.

mod cookie_file;
mod listener;

use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, io};

use muster_proto::v1::{Frame, Opened, Payload, X11Display, X11Request, outcome};
use muster_proto::x11::tunnel::{CHANNELS, X11Tunnel};
use prost::Message;
use tonic::Code;

use self::cookie_file::CookieFile;
use self::listener::DisplayListener;
use super::fault::describe;
use super::job::LaunchedJob;
use super::process::start::TaskProcess;
use super::protocol::socket::{
    RequestEnvelope, SupervisorConnection, SupervisorReply, SupervisorRequest,
};
use super::sys::PollSet;
use crate::spool::UnitFolder;

/// The most displays of one job on a node.
const DISPLAYS: usize = 16;
/// How long X clients wait for a forwarder that is out of reach, as while an agent restarts.
const FORWARDER_PATIENCE: Duration = Duration::from_secs(60);
/// How long the cookie's file may take to write. It may be on a file server that hangs.
const WRITE_LIMIT: Duration = Duration::from_secs(60);

/// What the spool keeps, so that another process can remove the cookies if the supervisor is lost.
#[derive(Message)]
struct SavedCookies {
    #[prost(message, repeated, tag = "1")]
    files: Vec<CookieFile>,
}

/// Pass each forwarder's call to `attach`. In each iteration, call `register` and then `serve`. Call
/// `close` once the job's processes are gone.
pub struct JobDisplays<'a> {
    job: &'a LaunchedJob,
    folder: &'a UnitFolder,
    displays: Vec<ForwardedDisplay>,
}

struct ForwardedDisplay {
    description: X11Display,
    listener: DisplayListener,
    cookie_file: CookieFile,
    /// The process that writes the cookie's file, with its deadline, until the display can be used.
    writer: Option<(TaskProcess, Instant)>,
    forwarder: ForwarderState,
    tunnel: X11Tunnel<TcpStream>,
}

enum ForwarderState {
    Connected(SupervisorConnection),
    AwaitedUntil(Instant),
    Gone,
}

impl<'a> JobDisplays<'a> {
    pub fn new(job: &'a LaunchedJob, folder: &'a UnitFolder) -> Self {
        Self { job, folder, displays: Vec::new() }
    }

    /// The displays that can be used.
    pub fn describe(&self) -> impl Iterator<Item = &X11Display> {
        let ready = self.displays.iter().filter(|display| display.writer.is_none());
        ready.map(|display| &display.description)
    }

    pub fn attach(&mut self, forwarder: u64, request: X11Request, mut call: SupervisorConnection) {
        let known = self.displays.iter().position(|it| it.description.forwarder == forwarder);
        let index = match known {
            Some(index) => Ok(index),
            None if request.is_resumed => Err((Code::FailedPrecondition, "it has closed".into())),
            None => self.open(forwarder, request).map_err(|it| (Code::Aborted, describe(&it))),
        };
        match index {
            Ok(index) => self.displays[index].connect(call),
            Err((code, cause)) => call.answer(SupervisorReply::refused(code, cause)),
        }
    }

    /// Returns the new display's index.
    fn open(&mut self, forwarder: u64, request: X11Request) -> io::Result<usize> {
        if self.displays.len() == DISPLAYS {
            let oldest = self
                .displays
                .iter()
                .position(|it| !it.description.is_for_job && !it.is_connected());
            let full =
                || io::Error::other(format!("a job has {DISPLAYS} displays on a node at most"));
            self.remove(oldest.ok_or_else(full)?);
        }
        let listener = DisplayListener::bind()?;
        let cookie_file = CookieFile::name(self.job, listener.number)?;
        self.save(Some(&cookie_file))?;
        let writer = cookie_file.start_writing(self.job, &listener.cookie)?;
        self.displays.push(ForwardedDisplay {
            description: X11Display {
                forwarder,
                is_for_job: request.is_for_job,
                name: format!("localhost:{}.{}", listener.number, request.screen),
                authority: cookie_file.path.clone(),
            },
            listener,
            cookie_file,
            writer: Some((writer, Instant::now() + WRITE_LIMIT)),
            forwarder: ForwarderState::Gone,
            tunnel: X11Tunnel::default(),
        });
        Ok(self.displays.len() - 1)
    }

    fn save(&self, new: Option<&CookieFile>) -> io::Result<()> {
        let files = self.displays.iter().map(|display| &display.cookie_file).chain(new);
        let saved = SavedCookies { files: files.cloned().collect() };
        fs::write(self.folder.x11_cookies(), saved.encode_to_vec())
    }

    fn remove(&mut self, index: usize) {
        let display = self.displays.remove(index);
        display.writer.iter().for_each(|(writer, _)| writer.process.signal(libc::SIGKILL));
        // The display keeps its number meanwhile, since that names the cookie in a home folder.
        display.cookie_file.remove();
        // If this fails, a cleanup at worst looks for a cookie that is gone.
        let _ = self.save(None);
    }

    pub fn register<'w>(&'w self, wait: &mut PollSet<'w>) {
        self.displays.iter().for_each(|display| display.register(wait));
    }

    pub fn serve(&mut self) {
        for index in (0..self.displays.len()).rev() {
            let display = &mut self.displays[index];
            let served = display.serve();
            if let (Err(cause), ForwarderState::Connected(call)) = (&served, &mut display.forwarder)
            {
                call.answer(SupervisorReply::refused(Code::Aborted, cause));
            }
            // The job's own display stays, so that its port is not another user's to take.
            let is_gone = matches!(display.forwarder, ForwarderState::Gone);
            if served.is_err() || is_gone && !display.description.is_for_job {
                self.remove(index);
            }
        }
    }

    pub fn close(&mut self) {
        (0..self.displays.len()).rev().for_each(|index| self.remove(index));
    }
}

impl ForwardedDisplay {
    fn is_connected(&self) -> bool {
        matches!(self.forwarder, ForwarderState::Connected(_))
    }

    fn connect(&mut self, call: SupervisorConnection) {
        self.forwarder = ForwarderState::Connected(call);
        self.tunnel.lanes.reconnect();
        self.greet();
    }

    /// Sends the call's first frame, if the display can be used.
    fn greet(&mut self) {
        if let (ForwarderState::Connected(call), None) = (&mut self.forwarder, &self.writer) {
            let opened = Some(Opened::default());
            call.answer(SupervisorReply::Frame(Frame { opened, ..Frame::default() }));
        }
    }

    fn register<'w>(&'w self, wait: &mut PollSet<'w>) {
        match &self.forwarder {
            ForwarderState::Connected(call) => call.register(wait),
            ForwarderState::AwaitedUntil(deadline) => wait.until(Some(*deadline)),
            ForwarderState::Gone => {}
        }
        // The writer's end wakes the supervisor, as any child's does.
        match self.writer {
            Some((_, deadline)) => wait.until(Some(deadline)),
            None => self.listener.register(wait),
        }
        for (socket, interest) in self.tunnel.awaited() {
            if interest.reads {
                wait.readable(socket);
            }
            if interest.writes {
                wait.writable(socket);
            }
        }
    }

    /// An error ends the display, and says why.
    fn serve(&mut self) -> Result<(), String> {
        self.receive()?;
        if let Some((writer, deadline)) = &mut self.writer {
            match writer.progress() {
                Some(done) if done.kind() == outcome::Kind::Ran => self.writer = None,
                Some(fault) => return Err(fault.detail.clone()),
                None if Instant::now() < *deadline => return Ok(()),
                None => return Err("its cookie was not written in time".into()),
            }
            self.greet();
        }
        for client in self.listener.admit() {
            match self.forwarder {
                ForwarderState::Gone => {
                    client.refuse("the srun or salloc that forwarded this display is gone")
                }
                _ if self.tunnel.is_full() || !self.tunnel.lanes.bulk.has_room() => {
                    client.refuse(&format!("a forwarded display takes {CHANNELS} clients at once"))
                }
                _ => self.tunnel.open(client.socket, client.greeting),
            }
        }
        self.tunnel.pump();
        if let ForwarderState::Connected(call) = &mut self.forwarder {
            while call.flush()
                && let Some(frame) = self.tunnel.lanes.next_frame()
            {
                call.answer(SupervisorReply::Frame(frame));
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<(), String> {
        match &mut self.forwarder {
            ForwarderState::Connected(call) => {
                call.fill();
                while let Some(RequestEnvelope { ask }) = call.next() {
                    let Some(SupervisorRequest::Frame(frame)) = ask else { continue };
                    let tunnel = &mut self.tunnel;
                    let opened = tunnel.lanes.receive(frame).and_then(|()| tunnel.next_opened());
                    if opened.map_err(|overrun| overrun.to_string())?.is_some() {
                        return Err("only the node opens a channel".into());
                    }
                }
                if call.is_closed() {
                    let deadline = Instant::now() + FORWARDER_PATIENCE;
                    self.forwarder = ForwarderState::AwaitedUntil(deadline);
                }
            }
            ForwarderState::AwaitedUntil(deadline) if *deadline <= Instant::now() => {
                self.forwarder = ForwarderState::Gone;
                self.tunnel.close_all();
            }
            ForwarderState::AwaitedUntil(_) | ForwarderState::Gone => {}
        }
        Ok(())
    }
}

/// Points a step's tasks to the display of the step's own forwarder, or else to the job's. Returns
/// the cookie's file, unless that is `~/.Xauthority`.
pub fn give_display<'a>(
    payload: &mut Payload,
    displays: &'a [X11Display],
    forwarder: u64,
) -> Option<&'a str> {
    let own = displays.iter().find(|display| display.forwarder == forwarder);
    let display = own.or_else(|| displays.iter().find(|display| display.is_for_job));
    let (display, environment) = display.zip(payload.environment.as_mut())?;
    let variables = &mut environment.variables;
    variables.retain(|entry| !entry.starts_with(b"DISPLAY=") && !entry.starts_with(b"XAUTHORITY="));
    variables.push(format!("DISPLAY={}", display.name).into());
    let file = Some(&*display.authority).filter(|path| !path.is_empty())?;
    variables.push(format!("XAUTHORITY={file}").into());
    Some(file)
}

/// Removes the cookies of a job whose supervisor is lost.
pub fn clean_up(folder: &UnitFolder) {
    let bytes = fs::read(folder.x11_cookies()).unwrap_or_default();
    SavedCookies::decode(&*bytes).unwrap_or_default().files.iter().for_each(CookieFile::remove);
    let _ = fs::remove_file(folder.x11_cookies());
}
