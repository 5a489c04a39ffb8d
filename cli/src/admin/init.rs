//! `muster init`: a new cluster, with this host as its one controller.

use anyhow::{Result, ensure};
use clap::Args;
use muster_controller::data;
use muster_proto::Address;
use muster_proto::tls::{Authority, Identity, Role};
use muster_slurm::config::CERTIFICATE_LIFETIME;

use super::home::{Home, Naming};

pub const START: &str = "systemctl enable --now muster-controller muster-agent";

#[derive(Args)]
pub struct Init {
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    home: Home,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let (address, home) = (self.naming.address()?, self.home);
        must_be_vacant(&home)?;
        home.create()?;
        data::found(&home.data(), &address.name, std::slice::from_ref(&address))?;
        certify(&home, &Authority::generate()?, &address, 0)?;
        eprintln!(
            "muster: founded a cluster, with the controller {address}. Start it with `{START}`"
        );
        Ok(())
    }
}

pub fn must_be_vacant(home: &Home) -> Result<()> {
    ensure!(
        !home.of_controller().has_certificate() && !home.of_agent().has_certificate(),
        "this host belongs to a cluster already. To give that up, move {} away",
        home.state.display()
    );
    Ok(())
}

/// Gives this host the credentials of a cluster's only controller, and of its console.
pub fn certify(home: &Home, authority: &Authority, me: &Address, admitted_ms: i64) -> Result<()> {
    for (role, folder) in
        [(Role::Console, home.of_agent()), (Role::Controller, home.of_controller())]
    {
        folder.keep_controllers(std::slice::from_ref(me))?;
        let identity = Identity { host: me.name.clone(), role, admitted_ms };
        authority.issue(&identity, CERTIFICATE_LIFETIME, &folder)?;
    }
    Ok(())
}
