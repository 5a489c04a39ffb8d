//! A reservation's resources and holders, as the history of the cluster's capacity keeps them.

use muster_proto::v1::Reservation;
use muster_slurm::associations::Associations;
use muster_slurm::units::Time;
use muster_slurm::usage::Amounts;
use serde::{Deserialize, Serialize};

use crate::index::is_maintenance;

/// A reservation as it stood at one change of the capacity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservedCapacity {
    pub(super) start: Time,
    pub(super) end: Time,
    pub(super) is_maintenance: bool,
    /// Other jobs may then run on the nodes, so the cluster's figures do not count the nodes as
    /// reserved.
    pub(super) ignores_jobs: bool,
    /// The resources of the reservation's nodes. `down` is the part that is out of service.
    pub(super) all: Amounts,
    pub(super) down: Amounts,
    /// The id, the account and the user of each association that the reservation is for.
    pub(super) holders: Vec<(u32, String, String)>,
}

impl ReservedCapacity {
    /// As in Slurm, the holders are the named accounts or, if users are named, those users'
    /// associations.
    pub(super) fn new(
        reservation: &Reservation,
        all: Amounts,
        down: Amounts,
        directory: &Associations,
    ) -> Self {
        let Reservation { users, accounts, .. } = reservation;
        let holders = directory.associations().filter(|association| {
            let is_its_user = match users.is_empty() {
                true => association.user.is_empty(),
                false => users.contains(&association.user),
            };
            is_its_user && (accounts.is_empty() || accounts.contains(&association.account))
        });
        Self {
            start: Time(reservation.start_ms),
            end: Time(reservation.end_ms),
            is_maintenance: is_maintenance(reservation),
            ignores_jobs: reservation.flags.is_some_and(|flags| flags.ignore_jobs),
            all,
            down,
            holders: holders
                .map(|association| {
                    (association.id, association.account.clone(), association.user.clone())
                })
                .collect(),
        }
    }
}
