//! `--x11`, with real X clients and a real X server.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Stdio};

use muster_proto::x11::authority::AuthorityEntry;
use muster_proto::x11::setup::Greeting;
use muster_proto::x11::tunnel::CHANNELS;

use crate::jobs::steps::exit_code;
use crate::support::{Cluster, CommandOutput, wait_for};

pub const TOOLS: &[&str] = &["Xvfb", "xauth", "xlogo", "xwd", "pgrep"];

crate::tests! {
    Programs(TOOLS): an_x_client_draws_in_xvfb_and_another_user_cannot_connect,
    Programs(TOOLS): x11_reaches_the_nodes_that_it_names,
    Programs(TOOLS): a_stalled_x_client_holds_up_nothing_else,
}

const USER: u32 = 61001;
const STRANGER: u32 = 61003;
const REAL_COOKIE: &str = "00112233445566778899aabbccddeeff";

/// An X server, whose cookie is in the file `xauth` of `USER`'s.
pub struct Desktop {
    server: Child,
    /// Assignments that lead a shell's commands to the server.
    pub variables: String,
}

impl Desktop {
    pub fn start(cluster: &Cluster) -> Self {
        cluster.sh(&format!("xauth -f server-auth add :0 . {REAL_COOKIE} 2>/dev/null"));
        let line = "exec Xvfb -displayfd 1 -auth server-auth -noreset -nolisten tcp -screen 0 256x256x24 -fbdir .";
        let mut server = cluster.shell(line).stdout(Stdio::piped()).spawn().unwrap();
        let number = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        cluster.sh(&format!(
            "xauth -f xauth add :{number} . {REAL_COOKIE} 2>/dev/null; chown {USER} xauth"
        ));
        let variables = format!("DISPLAY=:{number} XAUTHORITY={}", cluster.path("xauth").display());
        Self { server, variables }
    }

    fn run(&self, cluster: &Cluster, script: &str) -> CommandOutput {
        cluster.run_as(USER, &format!("export {}; {script}", self.variables))
    }
}

impl Drop for Desktop {
    /// SIGTERM lets the server remove its socket and its lock.
    fn drop(&mut self) {
        crate::jobs::steps::signal(&self.server, nix::sys::signal::Signal::SIGTERM);
        let _ = self.server.wait();
    }
}

/// An `srun --x11` whose task has said where its display is, and then runs each line that it is sent.
struct RemoteShell {
    srun: Child,
    output: BufReader<ChildStdout>,
    display: String,
    authority: String,
}

impl RemoteShell {
    fn start(cluster: &Cluster, desktop: &Desktop) -> Self {
        let mut command =
            cluster.shell(&format!("{} exec srun --x11 -w n1 bash", desktop.variables));
        let command = command.uid(USER).gid(USER).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut srun = command.spawn().unwrap();
        let output = BufReader::new(srun.stdout.take().unwrap());
        let mut shell = Self { srun, output, display: String::new(), authority: String::new() };
        shell.display = shell.ask("echo $DISPLAY");
        shell.authority = shell.ask("echo $XAUTHORITY");
        shell
    }

    fn ask(&mut self, line: &str) -> String {
        writeln!(self.srun.stdin.as_mut().unwrap(), "{line}").unwrap();
        let mut answer = String::new();
        self.output.read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }

    fn cookie(&self) -> Vec<u8> {
        let file = fs::read(&self.authority).unwrap();
        AuthorityEntry::all_in(&file).next().unwrap().cookie.to_vec()
    }

    fn dial(&self) -> std::io::Result<TcpStream> {
        let number: u16 =
            self.display["localhost:".len()..].trim_end_matches(".0").parse().unwrap();
        TcpStream::connect((Ipv4Addr::LOCALHOST, 6000 + number))
    }

    /// Returns the connection and the server's description of itself, or the reason for a refusal.
    fn connect(&self, cookie: &[u8]) -> Result<(TcpStream, Vec<u8>), String> {
        let mut socket = self.dial().unwrap();
        socket.write_all(&Greeting::USUAL.request(cookie)).unwrap();
        let mut head = [0; 8];
        socket.read_exact(&mut head).unwrap();
        let mut rest = vec![0; usize::from(u16::from_le_bytes([head[6], head[7]])) * 4];
        socket.read_exact(&mut rest).unwrap();
        match head[0] {
            1 => Ok((socket, rest)),
            _ => Err(String::from_utf8_lossy(&rest[..head[1].into()]).into()),
        }
    }

    fn finish(mut self) {
        drop(self.srun.stdin.take());
        assert_eq!(exit_code(&mut self.srun), 0);
    }
}

/// How many pixels of the screen have the colour #123456.
fn pixels(cluster: &Cluster) -> usize {
    let screen = fs::read(cluster.path("Xvfb_screen0")).unwrap();
    screen.windows(3).filter(|pixel| *pixel == [0x56, 0x34, 0x12]).count()
}

fn an_x_client_draws_in_xvfb_and_another_user_cannot_connect() {
    let cluster = Cluster::start();
    let desktop = Desktop::start(&cluster);
    let mut shell = RemoteShell::start(&cluster, &desktop);
    assert_eq!(pixels(&cluster), 0);
    shell.ask("xlogo -geometry 200x200+0+0 -bg '#123456' >/dev/null & echo");
    wait_for(true, || pixels(&cluster) > 10_000);

    let real = hex::decode(REAL_COOKIE).unwrap();
    assert_ne!(shell.cookie(), real);
    assert_eq!(shell.connect(&real).unwrap_err(), "this display needs its job's cookie");
    let RemoteShell { display, authority, .. } = &shell;
    let refused =
        cluster.run_as(STRANGER, &format!("DISPLAY={display} XAUTHORITY={authority} xwd -root"));
    assert!(refused.code != 0 && refused.err.contains("needs its job's cookie"), "{refused:?}");

    // The window outlives both agents, and a picture of it arrives unchanged.
    cluster.kill("n1");
    cluster.kill("login");
    cluster.up();
    assert_eq!(shell.ask("xwd -root -silent -out far; echo $?"), "0");
    assert!(pixels(&cluster) > 10_000);
    let same = desktop.run(
        &cluster,
        "xwd -root -silent -out near; cmp <(tail -c 262144 near) <(tail -c 262144 far)",
    );
    assert_eq!(same.code, 0, "{same:?}");

    let authority = shell.authority.clone();
    shell.finish();
    wait_for((0, false), || (pixels(&cluster), fs::exists(&authority).unwrap()));

    // A supervisor that is killed leaves no cookie either.
    let mut shell = RemoteShell::start(&cluster, &desktop);
    let job = shell.ask("echo $SLURM_JOB_ID");
    let folder = cluster.local.root().join(format!("spool/n1/{job}.0"));
    let line = format!("supervise {} *$", folder.display());
    cluster.sh(&format!("kill -9 $(pgrep -f '{line}')"));
    wait_for(false, || fs::exists(&shell.authority).unwrap());
    assert_ne!(exit_code(&mut shell.srun), 0);
}

fn x11_reaches_the_nodes_that_it_names() {
    let cluster = Cluster::with_settings("PrologFlags=X11");
    let desktop = Desktop::start(&cluster);
    let probe = "#!/bin/bash\n[[ $DISPLAY = localhost:* ]] && xwd -root -silent >/dev/null && echo $SLURMD_NODENAME\ntrue";
    fs::write(cluster.path("probe"), probe).unwrap();
    cluster.sh("chmod 755 probe");
    for (command, nodes) in [
        ("srun -N2 --x11 --export=NONE ./probe", "n1 n2"),
        ("srun -N2 --x11=batch ./probe", "n1"),
        ("salloc -N2 --x11=last srun ./probe", "n2"),
        ("salloc -N2 sh -c 'srun --x11=first ./probe; srun ./probe'", "n1"),
        ("srun --x11 -w n2 ./probe : -w n1 ./probe", "n1 n2"),
        // The inner command finds a display such as `ssh -X` makes.
        ("srun --x11 -w n1 srun --overlap --x11 ./probe", "n1"),
    ] {
        let ran = desktop.run(&cluster, &format!("set -o pipefail; {command} | sort | xargs"));
        assert_eq!((ran.code, &*ran.out), (0, nodes), "{command}: {}", ran.err);
    }

    let jobs = cluster.sh("sacct -aXn | wc -l");
    for (command, error) in [
        ("DISPLAY= srun --x11 true", "No DISPLAY variable set"),
        ("DISPLAY=desk salloc --x11 true", "Error parsing DISPLAY"),
        ("DISPLAY=:59000 srun --x11 true", "Cannot reach display \":59000\""),
        ("XAUTHORITY=/dev/null srun --x11 true", "Could not retrieve magic cookie"),
        ("srun --x11=some true", "Invalid --x11 specification"),
        ("salloc --x11 --no-shell", "cannot be used with --no-shell"),
    ] {
        let ran = desktop.run(&cluster, command);
        assert!(ran.code != 0 && ran.err.contains(error), "{command}: {ran:?}");
    }
    assert_eq!(cluster.sh("sacct -aXn | wc -l"), jobs);
}

fn a_stalled_x_client_holds_up_nothing_else() {
    let cluster = Cluster::start();
    let desktop = Desktop::start(&cluster);
    let mut shell = RemoteShell::start(&cluster, &desktop);
    let cookie = shell.cookie();

    // It asks for 25 MB of pictures, and reads none of them yet.
    let (mut stalled, setup) = shell.connect(&cookie).unwrap();
    let vendor = usize::from(u16::from_le_bytes([setup[16], setup[17]])).next_multiple_of(4);
    let root = &setup[32 + vendor + 8 * usize::from(setup[21])..][..4];
    let get_image = [&[73, 2, 5, 0][..], root, &[0, 0, 0, 0, 0, 1, 0, 1], &[0xff; 4]].concat();
    stalled.write_all(&get_image.repeat(100)).unwrap();
    let idle = Vec::from_iter((0..100).map(|_| shell.dial().unwrap()));
    assert_eq!(shell.ask("xwd -root -silent >/dev/null; echo $?"), "0");
    drop(idle);

    // The node may not have seen the end of `xwd` yet.
    let mut others = Vec::new();
    wait_for(CHANNELS - 1, || {
        others.extend(std::iter::from_fn(|| shell.connect(&cookie).ok()));
        others.len()
    });
    assert_eq!(
        shell.connect(&cookie).unwrap_err(),
        "a forwarded display takes 128 clients at once"
    );

    let mut picture = vec![0; 32 + 256 * 256 * 4];
    for sequence in 1..=100 {
        stalled.read_exact(&mut picture).unwrap();
        assert_eq!([picture[0], picture[2]], [1, sequence]);
    }
    shell.finish();
}
