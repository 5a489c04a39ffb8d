//! Whether full disks keep the controllers from writing, judged from probes. There is no I/O here.

use std::collections::BTreeSet;

use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;

/// The names of the controllers whose disks are full, and of those that can write. A controller in
/// neither set has not answered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ControllerDisks {
    full: BTreeSet<String>,
    writable: BTreeSet<String>,
}

impl ControllerDisks {
    /// Applies the answer to a probe, and returns whether anything changed.
    pub fn probed(&mut self, status: &ControllerStatus) -> bool {
        let note = |set: &mut BTreeSet<String>, belongs| match belongs {
            true => set.insert(status.name.clone()),
            false => set.remove(&status.name),
        };
        let is_writable = status.role() != Role::Unreachable && !status.disk_full;
        note(&mut self.full, status.disk_full) | note(&mut self.writable, is_writable)
    }

    /// Returns a message for users if no majority of the controllers can write and at least one has
    /// a full disk.
    pub fn shortage(&self, controllers: usize) -> Option<String> {
        (!self.full.is_empty() && self.writable.len() <= controllers / 2).then(|| {
            let names = Vec::from_iter(self.full.iter().map(String::as_str)).join(", ");
            format!("no quorum of controllers can write: the disk is full on {names}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_only_while_no_majority_can_write() {
        let mut disk_space = ControllerDisks::default();
        for (name, role, disk_full, named) in [
            ("a", Role::Leader, false, None),
            ("b", Role::Follower, false, None),
            ("c", Role::Follower, true, None),
            ("b", Role::Follower, true, Some("b, c")),
            ("b", Role::Unreachable, false, Some("c")),
            ("c", Role::Unreachable, false, None),
        ] {
            let name = name.into();
            let role = role.into();
            assert!(disk_space.probed(&ControllerStatus {
                name,
                role,
                disk_full,
                ..<_>::default()
            }));
            let shortage = disk_space.shortage(3);
            assert_eq!(shortage.as_ref().and_then(|it| it.rsplit(" on ").next()), named);
        }
    }
}
