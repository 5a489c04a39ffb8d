//! `muster init`: founds a cluster, with this host as its only controller.

use anyhow::{Result, ensure};
use clap::Args;
use muster_controller::data;
use muster_proto::Address;
use muster_proto::tls::{Authority, Credentials, Identity, Role};
use muster_slurm::config::CERTIFICATE_LIFETIME;

use crate::host::{HostNameArgs, StateFolder};

pub const START_COMMAND: &str = "systemctl enable --now muster-controller muster-agent";

#[derive(Args)]
pub struct InitArgs {
    #[command(flatten)]
    naming: HostNameArgs,
    #[command(flatten)]
    home: StateFolder,
}

impl InitArgs {
    pub fn run(self) -> Result<()> {
        let address = self.naming.address()?;
        let home = self.home;
        if is_controller(&home, &address, self.naming.has_address()) {
            eprintln!("muster: {} is a controller already, so nothing was changed", address.name);
            return Ok(());
        }
        ensure_not_a_member(&home)?;
        home.create()?;
        data::found(&home.data(), &address.name, std::slice::from_ref(&address))?;
        certify(&home, &Authority::generate()?, &address, 0)?;
        eprintln!(
            "muster: founded a cluster, with the controller {address}. Start it with `{START_COMMAND}`"
        );
        Ok(())
    }
}

/// Whether this host has a log and a controller's certificate under this name. The address is compared
/// only if it `was_given`.
pub fn is_controller(home: &StateFolder, me: &Address, was_given: bool) -> bool {
    let folder = home.of_controller();
    Credentials::load(&folder).is_ok_and(|held| held.identity().host == me.name)
        && home.data().join("log").exists()
        && (!was_given || folder.controllers().is_ok_and(|all| all.contains(me)))
}

pub fn ensure_not_a_member(home: &StateFolder) -> Result<()> {
    ensure!(
        !home.of_controller().has_certificate() && !home.of_agent().has_certificate(),
        "this host belongs to a cluster already. To give that up, move {} away",
        home.state.display()
    );
    Ok(())
}

/// Issues this host the credentials of a cluster's only controller, and those of a console for its
/// agent.
pub fn certify(
    home: &StateFolder,
    authority: &Authority,
    me: &Address,
    admitted_ms: i64,
) -> Result<()> {
    for (role, folder) in
        [(Role::Console, home.of_agent()), (Role::Controller, home.of_controller())]
    {
        folder.keep_controllers(std::slice::from_ref(me))?;
        let identity = Identity { host: me.name.clone(), role, admitted_ms };
        authority.issue(&identity, CERTIFICATE_LIFETIME, &folder)?;
    }
    Ok(())
}
