//! The name and address under which the cluster knows this host.

use anyhow::{Result, anyhow};
use clap::Args;
use muster_commands::queries::refusals::refusal_text;
use muster_core::decide::host_names;
use muster_proto::Address;

#[derive(Args)]
pub struct HostNameArgs {
    /// What the cluster calls this host: for a node, its NodeName [default: its short name]
    #[arg(long)]
    name: Option<String>,
    /// Where others reach this host's controller [default: its name, and port 6827]
    #[arg(long, value_name = "HOST[:PORT]")]
    address: Option<String>,
}

impl HostNameArgs {
    pub fn has_address(&self) -> bool {
        self.address.is_some()
    }

    pub fn address(&self) -> Result<Address> {
        let full = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let name = self.name.as_deref().or(full.split('.').next()).unwrap_or_default();
        let names = host_names(name).map_err(|refusal| anyhow!(refusal_text(&refusal)))?;
        anyhow::ensure!(names.contains(name), "{name} is more than one name");
        let place = self.address.as_deref().unwrap_or(name);
        let has_port = place.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
        let port = if has_port { String::new() } else { format!(":{}", Address::DEFAULT_PORT) };
        format!("{name}={place}{port}").parse().map_err(|cause| anyhow!("{place}: {cause}"))
    }
}
