//! A process that a test starts by itself, beside a cluster's own.

use std::net::TcpListener;
use std::process::{Child, Stdio};

use super::Cluster;

/// It is killed when this is dropped.
pub struct BackgroundProcess(Child);

impl Cluster {
    pub fn daemon(&self, command: &str) -> BackgroundProcess {
        let script = format!("exec {command} 2>>\"$MUSTER_DIR/output/others.log\"");
        BackgroundProcess(self.shell(&script).stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// On loopback, with the two ports after it free too, and below those that local clusters take.
pub fn free_address() -> String {
    let are_free = |first: &u16| {
        (*first..first + 3).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
    };
    let port = std::iter::repeat_with(|| fastrand::u16(7000..9990)).find(are_free).unwrap();
    format!("127.0.0.1:{port}")
}
