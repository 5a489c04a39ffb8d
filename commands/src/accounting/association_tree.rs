//! Lists associations in the order of their tree, as `sacctmgr` and `sshare` show them.

use muster_proto::v1::Association;
use muster_slurm::associations::{Associations, ROOT, parent_account};

/// The number that Slurm stores for `Fairshare=parent`, and shows in dump files and JSON.
pub const PARENT_SHARES: u32 = i32::MAX as u32;

/// The children of an association: users and then accounts, each sorted by name.
pub fn below<'a>(directory: &'a Associations, association: &Association) -> Vec<&'a Association> {
    let mut children = Vec::from_iter(directory.children(association.id));
    children.sort_by_key(|child| (child.user.is_empty(), &child.user, &child.account));
    children
}

/// Every association, each before its children. `PrivateData` may hide the root, so there can be
/// several tops.
pub fn tree(directory: &Associations) -> Vec<&Association> {
    let is_top = |association: &&Association| directory.own(parent_account(association)).is_none();
    let mut unvisited = Vec::from_iter(directory.associations().filter(is_top));
    unvisited.sort_by_key(|top| std::cmp::Reverse((top.account != ROOT, &top.account, &top.user)));
    let mut all = Vec::new();
    while let Some(association) = unvisited.pop() {
        all.push(association);
        unvisited.extend(below(directory, association).into_iter().rev());
    }
    all
}

/// The indent of each of `listed`, which is the length of the unbroken chain of listed accounts
/// above it.
pub fn depths(listed: &[&Association]) -> Vec<usize> {
    let mut accounts = std::collections::BTreeMap::new();
    let depth = |association: &&Association| {
        let depth = accounts.get(parent_account(association)).map_or(0, |above: &usize| above + 1);
        if association.user.is_empty() {
            accounts.insert(association.account.clone(), depth);
        }
        depth
    };
    listed.iter().map(depth).collect()
}

/// The path of an association from the root, as Slurm writes it: `/physics/0-alice/gpu/`.
pub fn lineage(directory: &Associations, association: &Association) -> String {
    let below_root =
        directory.lineage(association).filter(|it| !it.user.is_empty() || !it.parent.is_empty());
    let step = |it: &Association| match (&*it.user, &*it.partition) {
        ("", _) => format!("{}/", it.account),
        (user, "") => format!("0-{user}/"),
        (user, partition) => format!("0-{user}/{partition}/"),
    };
    Vec::from_iter(below_root.map(step))
        .into_iter()
        .rev()
        .fold("/".into(), |path: String, it| path + &it)
}
