//! A cluster and a browser that many cases share. The browser reaches `muster web` as it would from
//! another machine: through another port, and from another time zone.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::serve;
use crate::browser::Browser;
use crate::support::{BackgroundProcess, Cluster, wait_for};

const CONF: &str = "ClusterName=test\nKillWait=1\nDefMemPerCPU=10\nSlurmdParameters=config_overrides\n\
                    NodeName=n[1-4] CPUs=16 RealMemory=1000\nPartitionName=main Nodes=ALL Default=YES\n";
/// The time zone of `muster web`. The browser's is the machine's.
pub const ZONE: &str = "TZ=NPT-5:45";
const DESKTOP_WIDTH: u32 = 1280;

pub type Case = (&'static str, fn(&Scene));

macro_rules! cases {
    ($($name:ident,)*) => {
        pub const CASES: &[$crate::web::scene::Case] = &[$((stringify!($name), $name)),*];
    };
}
pub(super) use cases;

pub struct Scene {
    pub browser: Browser,
    live: ForwardedWeb,
    pub cluster: Cluster,
}

/// A `muster web`, and its address at the forwarded port.
pub struct ForwardedWeb {
    pub address: String,
    _process: BackgroundProcess,
}

impl ForwardedWeb {
    pub fn start(cluster: &Cluster, command: &str) -> Self {
        let (_process, printed) = serve(cluster, &format!("env {ZONE} {command}"));
        let (host, path) = printed.trim_start_matches("http://").split_once('/').unwrap();
        Self { address: format!("http://localhost:{}/{path}", forward(host.into())), _process }
    }
}

/// Forwards a free port to `target`, as `ssh -L` does, and returns the port.
fn forward(target: String) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let carry = |from: &TcpStream, to: &TcpStream| {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Write);
        });
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            carry(&near, &far);
            carry(&far, &near);
        }
    });
    port
}

impl Scene {
    pub fn start() -> Self {
        let cluster = Cluster::with_conf(CONF);
        let live = ForwardedWeb::start(&cluster, "muster web");
        Self { browser: Browser::start(&cluster), live, cluster }
    }

    /// Runs every case on an empty queue, and fails at the end if any did.
    pub fn run(&self, cases: &[Case]) {
        let fails = |(_, case): &&Case| {
            self.cluster.sh("scancel --me");
            wait_for("", || self.cluster.sh("squeue -h"));
            self.browser.resize(DESKTOP_WIDTH);
            catch_unwind(AssertUnwindSafe(|| case(self))).is_err()
        };
        let failed = Vec::from_iter(cases.iter().filter(fails).map(|(name, _)| name));
        assert!(failed.is_empty(), "these cases failed: {failed:#?}");
    }

    /// Opens a page of the live cluster.
    pub fn open(&self, page: &str) {
        self.browser.open(&format!("{}{page}", self.live.address));
    }

    /// Types into a form's field, and sends the form.
    pub fn fill(&self, field: &str, text: &str) {
        let input = format!("document.querySelector('input[name={field}]:not([type=hidden])')");
        self.browser.ask(&format!("({input}.value = '', {input}.focus(), window.isOld = true)"));
        self.browser.press(&format!("{text}{}", super::ENTER));
        self.await_next_page();
    }

    /// Moves the slider to a time, given in JavaScript, and waits for that moment's page.
    pub fn slide_to(&self, time_ms: &str) {
        let events = "['input', 'change'].map((it) => slider.dispatchEvent(new Event(it)))";
        self.browser.ask(&format!("(window.isOld = true, slider.value = {time_ms}, {events})"));
        self.await_next_page();
    }

    fn await_next_page(&self) {
        wait_for(true, || self.browser.ask("!window.isOld && document.readyState === 'complete'"));
    }
}
