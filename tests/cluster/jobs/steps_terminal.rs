//! `srun --pty`, `sattach` and `salloc` on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Child;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, Winsize, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::Signal;
use nix::sys::termios::{LocalFlags, tcgetattr};

use crate::jobs::steps::{exit_code, signal};
use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_shell_carries_on_through_a_failover_and_restarts_of_agents,
    Nothing: a_lost_terminal_is_rejoined_with_sattach,
    Nothing: the_terminal_is_restored_when_srun_is_ended,
    Nothing: salloc_shares_its_terminal_with_a_shell,
}

const SHELL: &str = "bash --norc";

/// A command on a pseudo-terminal of its own, which the test types into and reads from.
pub struct Terminal {
    pub master: PtyMaster,
    /// Kept open so that the terminal's modes can be read after the command has exited.
    slave: File,
    pub child: Child,
    unread: String,
}

impl Terminal {
    pub fn run(cluster: &Cluster, command: &str) -> Self {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = posix_openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let slave = options.open(ptsname_r(&master).unwrap()).unwrap();
        let script = format!("stty rows 24 cols 80; PS1='ready> ' exec setsid --ctty {command}");
        let stream = || slave.try_clone().unwrap();
        let child =
            cluster.shell(&script).stdin(stream()).stdout(stream()).stderr(stream()).spawn();
        let mut terminal = Self { master, slave, child: child.unwrap(), unread: String::new() };
        terminal.expect("ready> ");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads up to and including `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        wait_for(text, || {
            let mut bytes = Vec::new();
            self.master.read_to_end(&mut bytes).ok();
            self.unread += &String::from_utf8_lossy(&bytes);
            if self.unread.contains(text) { text.to_owned() } else { self.unread.clone() }
        });
        self.unread = self.unread.split_once(text).unwrap().1.into();
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str, answer: &str) {
        self.press(&format!("{line}\r"));
        self.expect(answer);
        self.expect("ready> ");
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.slave).unwrap().local_flags.contains(LocalFlags::ICANON)
    }
}

fn a_shell_carries_on_through_a_failover_and_restarts_of_agents() {
    let cluster = Cluster::start();
    let mut terminal = Terminal::run(&cluster, &format!("srun -w n1 --pty {SHELL}"));
    terminal.ask("n=0; stty size", "24 80");
    for (daemon, count) in [cluster.leader().as_str(), "n1", "login"].into_iter().zip(1..) {
        cluster.kill(daemon);
        terminal.press("echo count $((++n))\r");
        cluster.up();
        terminal.expect(&format!("count {count}"));
    }
    let size = Winsize { ws_row: 50, ws_col: 132, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, and the kernel only reads `size` during the call.
    let status = unsafe { libc::ioctl(terminal.master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    nix::errno::Errno::result(status).unwrap();
    terminal.ask("until stty size | grep ^5; do sleep 0.05; done", "50 132");
    terminal.press("sh -c 'echo sleep$0; exec sleep 300' ing\r");
    terminal.expect("sleeping");
    terminal.press("\x03");
    terminal.ask("echo status $?", "status 130");
    terminal.ask("srun printenv SLURM_STEP_ID | sed s/^/step=/", "step=1");
    assert!(terminal.is_raw());
    terminal.press("exit 6\r");
    assert_eq!((exit_code(&mut terminal.child), terminal.is_raw()), (6, false));
}

fn a_lost_terminal_is_rejoined_with_sattach() {
    let cluster = Cluster::start();
    let mut first = Terminal::run(&cluster, &format!("srun --pty {SHELL}"));
    first.ask("kept=42; echo $((kept + 1))", "43");
    drop(first.master);
    assert_eq!(exit_code(&mut first.child), 129);

    let job = cluster.sh("squeue -h -o %i");
    let mut second = Terminal::run(&cluster, &format!("sattach {job}.0"));
    second.ask("echo $((kept + 2))", "44");
    second.press("exit 0\r");
    assert_eq!((exit_code(&mut second.child), second.is_raw()), (0, false));
    cluster.wait_state(&job, "COMPLETED");
}

fn the_terminal_is_restored_when_srun_is_ended() {
    let cluster = Cluster::start();
    let mut terminal = Terminal::run(&cluster, &format!("srun --pty {SHELL}"));
    signal(&terminal.child, Signal::SIGTERM);
    assert_eq!((exit_code(&mut terminal.child), terminal.is_raw()), (137, false));
    terminal.expect("srun: forcing job termination\r\n");
}

fn salloc_shares_its_terminal_with_a_shell() {
    let cluster = Cluster::start();
    let mut terminal = Terminal::run(&cluster, SHELL);
    terminal.ask(&format!("salloc env PS1='ready> ' {SHELL}"), "Granted job allocation");
    terminal.ask("suspend", "Stopped");
    terminal.ask("echo outside=$SLURM_JOB_NAME.", "outside=.");
    terminal.ask("fg", "salloc");
    terminal.ask("echo inside=$SLURM_JOB_NAME.", "inside=interactive.");
    // A job in the background leaves the keys to the shell.
    terminal.ask("srun -l echo behind & wait", "0: behind");
    terminal.ask("kill -KILL $$", "Relinquishing job allocation");
    terminal.press("exit 0\r");
    assert_eq!(exit_code(&mut terminal.child), 0);
}
