//! `muster witness`: its options, its start, and the report of what it has seen.
//!
//! `service` reads a request, `cosigner` judges it, and `folder` remembers the result.

mod cosigner;
mod folder;
mod service;

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use clap::Args;
use jiff::Timestamp;
use muster_client::console::{self, Exit};
use muster_client::visible::visible;
use muster_tlog::{KeyRole, VerifierKey};

use self::cosigner::Cosigner;
use self::folder::WitnessFolder;
use self::service::WitnessService;
use crate::listener::{HttpListener, TlsArgs};

#[derive(Args)]
pub struct WitnessArgs {
    /// Where the witness keeps its own key and what it has seen. The folder is made if need be
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// A file with the line that `muster log key` prints. Give one for each log
    #[arg(long, value_name = "FILE", required_unless_present = "status")]
    key: Vec<PathBuf>,
    /// The IP address and port
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:6831")]
    listen: SocketAddr,
    #[command(flatten)]
    tls: TlsArgs,
    /// The name in the witness's signatures, which is fixed at its first start [default: witness]
    #[arg(long)]
    name: Option<String>,
    /// A program to run at each alarm, with the report on its standard input
    #[arg(long, value_name = "PROGRAM")]
    alarm: Option<PathBuf>,
    /// Print what the witness has cosigned and its alarms, and exit with 1 if there is an alarm
    #[arg(long, conflicts_with_all = ["key", "listen", "name", "alarm", "tls_cert"])]
    status: bool,
}

impl WitnessArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let folder = WitnessFolder(self.dir);
        if self.status {
            return print_status(&folder);
        }
        let logs = read_log_keys(&self.key)?;
        let _lock = folder.lock()?;
        let key = folder.key(self.name.as_deref().unwrap_or("witness"))?;
        let own = key.verifier().name();
        if let Some(name) = self.name.filter(|name| name != own) {
            return Err(Exit::error(format!("this folder's witness is named {own}, not {name}")));
        }
        // A damaged checkpoint is reported now, and not at each request.
        folder.checkpoints()?;
        let listener = HttpListener::bind(self.listen, self.tls).await?;
        console::print(format!("{}\n{}\n", listener.url()?, key.verifier()))?;
        let cosigner = Arc::new(Mutex::new(Cosigner { folder, key, logs }));
        listener.serve(WitnessService { cosigner, alarm_program: self.alarm }).await
    }
}

fn read_log_keys(files: &[PathBuf]) -> Result<Vec<VerifierKey>, Exit> {
    let mut keys: Vec<VerifierKey> = Vec::new();
    for file in files {
        let key = muster_audit::read_key(file, KeyRole::Log)?;
        if keys.iter().any(|other| other.name() == key.name() && *other != key) {
            return Err(Exit::error(format!("two different keys are for the log {}", key.name())));
        }
        keys.push(key);
    }
    Ok(keys)
}

fn print_status(folder: &WitnessFolder) -> Result<(), Exit> {
    let no_witness = || Exit::error(format!("{} is not a witness's folder", folder.0.display()));
    let key = folder.public_key()?.ok_or_else(no_witness)?;
    let mut text = format!("witness  {key}\n");
    let mut add = |label: &str, line: &str, file: &Path| {
        let _ = writeln!(text, "{label:9}{}\n{:9}{}", visible(line.as_bytes()), "", file.display());
    };
    for (file, checkpoint) in folder.checkpoints()? {
        let damaged = |cause| Exit::error(format!("{}: {cause}", file.display()));
        let seconds = checkpoint.cosigned_at(&key).map_err(damaged)?;
        let time = Timestamp::from_second(seconds.cast_signed()).map_err(Exit::error)?;
        let tree = checkpoint.claimed();
        add("cosigned", &format!("{time} {} with {} leaves", tree.origin, tree.size), &file);
    }
    let alarms = folder.alarms()?;
    alarms.iter().for_each(|(file, summary)| add("ALARM", summary, file));
    console::print(text)?;
    if alarms.is_empty() { Ok(()) } else { Err(Exit::silent(1)) }
}
