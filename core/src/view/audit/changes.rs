//! Compares an event with what it replaced, and bounds the result.

use muster_proto::v1::change::Entity;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    Association, Change, Edits, FieldChange, LoggedEvent, PartitionConfig, Replaced, Reservation,
};
use muster_slurm::changes::{accounts, cluster, compare, differing, field, job, set};
use muster_slurm::config;
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::syntax::hostlist;
use prost::Message;

use crate::view::reason::held;

/// The most that one event lists. Any others are counted.
const MOST_CHANGES: usize = 1000;
const MOST_BYTES: usize = 256 << 10;

/// All that an event changed. `replaced` is what [`replaced_by`](super::replaced_by) gave for it.
pub fn changes(event: &Kind, replaced: Option<&Replaced>) -> Vec<Change> {
    let Some(Replaced { earlier, raw_usages, .. }) = replaced else { return Vec::new() };
    if earlier.is_empty() {
        return compared(None, event, raw_usages);
    }
    let earlier = earlier.iter().flat_map(|old| &old.kind);
    earlier.flat_map(|old| compared(Some(old), event, raw_usages)).collect()
}

fn compared(old: Option<&Kind>, new: &Kind, raw_usages: &[u64]) -> Vec<Change> {
    vec![match (old, new) {
        (None, Kind::Configured(new)) => return config::changes(None, new),
        (Some(Kind::Configured(old)), Kind::Configured(new)) => {
            return config::changes(Some(old), new);
        }
        (Some(Kind::DirectoryEdited(old)), Kind::DirectoryEdited(new)) => {
            return edited(old, new, raw_usages);
        }
        (Some(Kind::PartitionUpdated(old)), Kind::PartitionUpdated(new)) => {
            // Any other partition is the one that was the default.
            let other = PartitionConfig { is_default: false, ..old.clone() };
            let new = if old.name == new.name { new } else { &other };
            config::partition_change(&old.name, [Some(old), Some(new)])
        }
        (None, Kind::Reserved(new)) => reserved(&new.name, [None, Some(new)]),
        (Some(Kind::Reserved(old)), Kind::Reserved(new)) => {
            reserved(&new.name, [Some(old), Some(new)])
        }
        (Some(Kind::Reserved(old)), Kind::Unreserved(name)) => reserved(name, [Some(old), None]),
        (Some(Kind::NodeChanged(old)), Kind::NodeChanged(new)) => {
            let [before, after] = [old, new].map(|it| cluster::of_outage(it.outage.as_ref()));
            set(Entity::Node, &new.node, differing(&before, &after))
        }
        (Some(Kind::NodeRemarked(old)), Kind::NodeRemarked(new)) => {
            let [before, after] = [old, new].map(cluster::of_remarks);
            set(Entity::Node, &new.node, differing(&before, &after))
        }
        (Some(Kind::NodesPowered(old)), Kind::NodesPowered(new)) => {
            let [before, after] =
                [old, new].map(|it| cluster::of_power(&it.power.clone().unwrap_or_default()));
            set(Entity::Node, hostlist::fold(&old.nodes), differing(&before, &after))
        }
        (Some(Kind::JobUpdated(old)), Kind::JobUpdated(new)) => {
            let [before, after] =
                [old, new].map(|it| it.spec.as_ref().map(job::of_job).unwrap_or_default());
            set(Entity::Job, new.job, differing(&before, &after))
        }
        (Some(Kind::JobRemarked(old)), Kind::JobRemarked(new)) => {
            let [mut before, after] = [old, new].map(job::of_remarks);
            before.retain(|(key, _)| after.iter().any(|(remarked, _)| remarked == key));
            set(Entity::Job, new.job, differing(&before, &after))
        }
        (Some(Kind::JobHeld(old)), Kind::JobHeld(new)) => {
            let [before, after] = [old, new].map(|it| vec![("Reason", held(it.hold()).into())]);
            set(Entity::Job, new.job, differing(&before, &after))
        }
        (Some(Kind::ArrayThrottled(old)), Kind::ArrayThrottled(new)) => {
            let [before, after] =
                [old, new].map(|it| vec![("ArrayTaskThrottle", it.throttle.to_string())]);
            set(Entity::Job, new.array, differing(&before, &after))
        }
        _ => return Vec::new(),
    }]
}

fn reserved(name: &str, versions: [Option<&Reservation>; 2]) -> Change {
    compare(Entity::Reservation, name, versions, &Reservation::default(), cluster::of_reservation)
}

fn edited(old: &Edits, new: &Edits, raw_usages: &[u64]) -> Vec<Change> {
    let mut raw_usages = raw_usages.iter();
    let edits = old.edits.iter().zip(new.edits.iter().flat_map(|edit| &edit.kind));
    let change = |(old, new): (&muster_proto::v1::Edit, &Edit)| {
        // The usage is missing where `PrivateData` hides it.
        let mut reset = || {
            let before = raw_usages.next().map(u64::to_string);
            vec![FieldChange { before, ..field("RawUsage", "", 0) }]
        };
        let versions = [old.kind.as_ref(), Some(new)];
        /// The old and the new record. The new one is `None` for an edit that sets no record.
        macro_rules! records {
            ($kind:path) => {
                versions
                    .map(|edit| if let Some($kind(record)) = edit { Some(record) } else { None })
            };
        }
        match new {
            Edit::Account(muster_proto::v1::Account { name, .. }) | Edit::RemoveAccount(name) => {
                let versions = records!(Edit::Account);
                compare(Entity::Account, name, versions, &<_>::default(), accounts::of_account)
            }
            Edit::Person(muster_proto::v1::Person { name, .. }) | Edit::RemovePerson(name) => {
                let versions = records!(Edit::Person);
                compare(Entity::User, name, versions, &<_>::default(), accounts::of_user)
            }
            Edit::Qos(muster_proto::v1::Qos { name, .. }) | Edit::RemoveQos(name) => {
                compare(Entity::Qos, name, records!(Edit::Qos), &<_>::default(), accounts::of_qos)
            }
            Edit::Association(Association { id, .. }) | Edit::RemoveAssociation(id) => {
                let versions = records!(Edit::Association);
                let usual = Association { shares: Some(1), ..Association::default() };
                let fields = accounts::of_association;
                identified(compare(Entity::Association, id, versions, &usual, fields), versions)
            }
            Edit::ResetAssociation(id) => {
                identified(set(Entity::Association, id, reset()), records!(Edit::Association))
            }
            Edit::ResetQos(name) => set(Entity::Qos, name, reset()),
            Edit::RenamePerson(it) => {
                set(Entity::User, &it.from, vec![field("Name", &it.from, &it.to)])
            }
        }
    };
    edits.map(change).collect()
}

fn identified(change: Change, [old, new]: [Option<&Association>; 2]) -> Change {
    let Association { account, user, partition, .. } = new.or(old).cloned().unwrap_or_default();
    Change { account, user, partition, ..change }
}

/// Cuts long values, and leaves out the changes past the limits.
pub(super) fn bound(logged: &mut LoggedEvent) {
    let mut bytes = 0;
    let mut kept = 0;
    for change in logged.changes.iter_mut().take(MOST_CHANGES) {
        for field in &mut change.fields {
            cut_around_difference(field);
        }
        cut(&mut change.name, 0);
        bytes += change.encoded_len();
        if bytes > MOST_BYTES && kept > 0 {
            break;
        }
        kept += 1;
    }
    logged.omitted_changes = (logged.changes.len() - kept) as u32;
    logged.changes.truncate(kept);
}

/// Two long values are shown from a little before where they begin to differ.
fn cut_around_difference(FieldChange { before, after, .. }: &mut FieldChange) {
    const CONTEXT_BYTES: usize = 64;
    let old = before.as_deref().unwrap_or_default();
    let common = old.bytes().zip(after.bytes()).take_while(|(old, new)| old == new).count();
    let from = if common < NAME_BYTES - CONTEXT_BYTES { 0 } else { common - CONTEXT_BYTES };
    if old.len().max(after.len()) > NAME_BYTES {
        before.iter_mut().chain([after]).for_each(|value| cut(value, from));
    }
}

fn cut(text: &mut String, from: usize) {
    let [start, end] = [from, from + NAME_BYTES].map(|at| text.floor_char_boundary(at));
    let gap = |is_cut| if is_cut { "..." } else { "" };
    *text = [gap(start > 0), &text[start..end], gap(end < text.len())].concat();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_change_is_cut_and_still_shows_what_differs() {
        let users = "u,".repeat(5000);
        let long = field("Users", format!("{users}ann"), format!("{users}bob,{users}"));
        let small = (1..5000).map(|node| set(Entity::Node, node, vec![field("Weight", 1, node)]));
        let changes =
            [set(Entity::Reservation, "r", vec![long])].into_iter().chain(small).collect();
        let mut logged = LoggedEvent { changes, ..LoggedEvent::default() };
        bound(&mut logged);
        assert_eq!((logged.changes.len(), logged.omitted_changes), (1000, 4000));
        let shown = &logged.changes[0].fields[0];
        assert_eq!(shown.before(), format!("...{}ann", "u,".repeat(32)));
        assert!(shown.after.contains(",bob,") && shown.after.len() == NAME_BYTES + 6);
    }
}
