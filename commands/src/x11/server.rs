//! The X server that `DISPLAY` names, and the user's cookie for it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use muster_client::console::Exit;
use muster_proto::x11::authority::{AuthorityEntry, IPV4, IPV6, LOCAL, WILD};
use muster_proto::x11::setup::{COOKIE_SCHEME, Greeting, REPLY_HEAD_BYTES, refusal_length};
use muster_slurm::syntax::number;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

const PORT_OF_DISPLAY_0: u16 = 6000;
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// The value of `DISPLAY`: `[HOST]:NUMBER[.SCREEN]`.
#[derive(Debug, PartialEq, Eq)]
struct DisplayName {
    /// `None` for this host's Unix socket.
    host: Option<String>,
    number: u16,
    screen: u32,
}

impl DisplayName {
    fn parse(text: &str) -> Option<Self> {
        let (host, rest) = text.rsplit_once(':')?;
        let (display, screen) = rest.split_once('.').unwrap_or((rest, "0"));
        let is_local = host.is_empty() || host.split('/').any(|part| part == "unix");
        let host = host.rsplit('/').next()?.trim_start_matches('[').trim_end_matches(']');
        Some(Self {
            host: (!is_local).then(|| host.into()),
            number: number(display)
                .filter(|it: &u16| it.checked_add(PORT_OF_DISPLAY_0).is_some())?,
            screen: number(screen)?,
        })
    }

    /// Returns a connection, and the server's address if that is not a Unix socket.
    async fn dial(&self) -> io::Result<(TcpStream, Option<SocketAddr>)> {
        if let Some(host) = &self.host {
            let socket = TcpStream::connect((&**host, PORT_OF_DISPLAY_0 + self.number)).await?;
            socket.set_nodelay(true)?;
            let peer = socket.peer_addr()?;
            return Ok((socket, Some(peer)));
        }
        // A server also listens on an abstract socket, which a private `/tmp` does not hide.
        let path = format!("/tmp/.X11-unix/X{}", self.number);
        let socket = match UnixStream::connect(&path).await {
            Ok(socket) => socket,
            Err(error) => UnixStream::connect(format!("\0{path}")).await.map_err(|_| error)?,
        };
        // It is only read and written, and those calls are the same for both kinds of socket.
        Ok((TcpStream::from_std(OwnedFd::from(socket.into_std()?).into())?, None))
    }
}

pub struct XServer {
    pub screen: u32,
    name: DisplayName,
    /// Empty for a server that admits the user without one.
    cookie: Vec<u8>,
    /// A server may reset when its last client leaves, and drop the clients that come just then.
    _first_client: TcpStream,
}

impl XServer {
    /// Connects to the server once, to see that it admits the user. The messages begin as Slurm's do.
    pub async fn find() -> Result<Self, Exit> {
        let text = env::var_os("DISPLAY").unwrap_or_default().to_string_lossy().into_owned();
        if text.is_empty() {
            return Err(Exit::error("No DISPLAY variable set, cannot setup x11 forwarding.")
                .and_advice("Log in with `ssh -X`."));
        }
        let name = DisplayName::parse(&text).ok_or_else(|| {
            Exit::error("Error parsing DISPLAY environment variable. Cannot use X11 forwarding.")
                .and_advice(format_args!("It is {text:?}, and must be like localhost:10.0 or :0."))
        })?;
        let try_out = async {
            let (mut socket, peer) = name.dial().await?;
            let cookie = cookie_for(&read_authority(), peer.map(|it| it.ip()), name.number);
            socket.write_all(&Greeting::USUAL.request(&cookie)).await?;
            let refusal = read_refusal(&mut socket).await?;
            Ok((socket, cookie, refusal))
        };
        let (socket, cookie, refusal) = in_time(try_out).await.map_err(|error| {
            Exit::error(format_args!(
                "Cannot reach display {text:?}: {error}. Cannot use X11 forwarding."
            ))
        })?;
        let Some(reason) = refusal else {
            return Ok(Self { screen: name.screen, name, cookie, _first_client: socket });
        };
        let cause = match cookie.is_empty() {
            true => "Could not retrieve magic cookie",
            false => "The magic cookie was refused",
        };
        Err(Exit::error(format_args!("{cause}. Cannot use X11 forwarding."))
            .and_error(format_args!("Display {text:?} says: {:?}", reason.trim())))
    }

    /// Begins a connection for a client with this greeting. The server's reply is left for the client.
    pub async fn connect(&self, greeting: Greeting) -> io::Result<ServerSocket> {
        in_time(async {
            let (mut socket, _) = self.name.dial().await?;
            socket.write_all(&greeting.request(&self.cookie)).await?;
            Ok(ServerSocket(socket))
        })
        .await
    }
}

async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(ANSWER_LIMIT, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

/// Returns the server's reason, if it refuses the client. sshd refuses by closing the connection.
async fn read_refusal(socket: &mut TcpStream) -> io::Result<Option<String>> {
    let mut head = [0; REPLY_HEAD_BYTES];
    if socket.read_exact(&mut head).await.is_err() {
        return Ok(Some("connection closed".into()));
    }
    let Some(length) = refusal_length(head) else { return Ok(None) };
    let mut reason = vec![0; length];
    socket.read_exact(&mut reason).await?;
    Ok(Some(String::from_utf8_lossy(&reason).into_owned()))
}

/// As for any X client, a file that cannot be read has no cookies.
fn read_authority() -> Vec<u8> {
    let named = env::var_os("XAUTHORITY").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = named.or_else(|| Some(env::home_dir()?.join(".Xauthority")));
    path.and_then(|path| fs::read(path).ok()).unwrap_or_default()
}

/// Finds the cookie as X libraries do. A Unix socket and the loopback both go by this host's name.
fn cookie_for(authority: &[u8], peer: Option<IpAddr>, display: u16) -> Vec<u8> {
    let (family, address) = match peer.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_loopback()) {
        Some(IpAddr::V4(ip)) => (IPV4, ip.octets().to_vec()),
        Some(IpAddr::V6(ip)) => (IPV6, ip.octets().to_vec()),
        None => (LOCAL, nix::unistd::gethostname().unwrap_or_default().into_vec()),
    };
    let number = display.to_string();
    let found = AuthorityEntry::all_in(authority).find(|entry| {
        (entry.family == WILD || entry.family == family && entry.address == address)
            && (entry.number.is_empty() || entry.number == number.as_bytes())
            && entry.scheme == COOKIE_SCHEME.as_bytes()
    });
    found.map(|entry| entry.cookie.to_vec()).unwrap_or_default()
}

/// A connection to the server, whose reads and writes never wait.
pub struct ServerSocket(pub TcpStream);

impl Read for ServerSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(buffer)
    }
}

impl Write for ServerSocket {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.try_write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_is_read_in_each_of_its_forms() {
        let read = |text| {
            let DisplayName { host, number, screen } = DisplayName::parse(text)?;
            Some(format!("{} {number} {screen}", host.as_deref().unwrap_or("-")))
        };
        for (text, expected) in [
            (":0", "- 0 0"),
            ("unix:1.2", "- 1 2"),
            ("login1/unix:10", "- 10 0"),
            ("localhost:10.0", "localhost 10 0"),
            ("tcp/desk.example.org:3", "desk.example.org 3 0"),
            ("[::1]:11", "::1 11 0"),
            ("::1:11.1", "::1 11 1"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(["0", ":", ":x", ":1.", ":-1", ":60000"].map(read), [const { None }; 6]);
    }

    #[test]
    fn the_cookie_is_the_first_for_this_server_and_display() {
        let entry = |family, address: &[u8], number: &str, cookie: &str| {
            let (number, cookie) = (number.as_bytes(), cookie.as_bytes());
            AuthorityEntry { family, address, number, scheme: COOKIE_SCHEME.as_bytes(), cookie }
                .encode()
        };
        let host = nix::unistd::gethostname().unwrap().into_vec();
        let file = [
            entry(LOCAL, b"another-host", "10", "foreign"),
            entry(LOCAL, &host, "10", "ssh"),
            entry(IPV4, &[192, 0, 2, 1], "10", "desk"),
            entry(WILD, b"", "0", "wild"),
            entry(LOCAL, &host, "7", "cut short"),
        ];
        let file = file.concat();
        let found = |peer: &str, display| {
            let cookie = cookie_for(&file[..file.len() - 1], peer.parse().ok(), display);
            String::from_utf8(cookie).unwrap()
        };
        assert_eq!(
            [found("", 10), found("::1", 10), found("192.0.2.1", 10)],
            ["ssh", "ssh", "desk"]
        );
        assert_eq!([found("", 0), found("", 1), found("", 7)], ["wild", "", ""]);
    }
}
