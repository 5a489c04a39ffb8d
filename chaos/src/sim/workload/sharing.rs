//! The site's accounts, and changes to their shares and limits.

use muster_proto::v1::edit::Kind as Change;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Edit, Edits, Limit, Person, Qos, Rename};

use super::WorkloadInputs;
use crate::sim::pick;
use crate::sim::site::{USERS, user};

/// Each account's name, shares and users.
pub const ACCOUNTS: [(&str, u32, &[u32]); 2] =
    [("big", 3, &[USERS[2], USERS[3]]), ("small", 1, &[USERS[4]])];

pub(super) fn edits(revision: u64, changes: impl IntoIterator<Item = Change>) -> Edits {
    Edits { revision, edits: changes.into_iter().map(|kind| Edit { kind: Some(kind) }).collect() }
}

fn own(account: &str, shares: u32) -> Association {
    Association {
        account: account.into(),
        parent: "root".into(),
        shares: Some(shares),
        ..<_>::default()
    }
}

fn member(account: &str, uid: u32) -> Association {
    Association { user: user(uid).name, parent: String::new(), ..own(account, 1) }
}

fn normal(limits: Vec<Limit>) -> Change {
    Change::Qos(Qos { name: "normal".into(), limits, ..Qos::default() })
}

/// Makes the edits that define the site's accounts, with no limits.
pub fn directory(revision: u64) -> Edits {
    let changes = ACCOUNTS.into_iter().flat_map(|(name, shares, users)| {
        let account = Change::Account(Account { name: name.into(), ..Account::default() });
        let users = users.iter().flat_map(move |uid| {
            let person =
                Person { name: user(*uid).name, default_account: name.into(), ..Person::default() };
            [Change::Person(person), Change::Association(member(name, *uid))]
        });
        [account, Change::Association(own(name, shares))].into_iter().chain(users)
    });
    edits(revision, changes.chain([normal(Vec::new())]))
}

/// Sets only limits that make a job wait, so that no refusal depends on the order of arrival.
pub fn edit_directory(draw: &mut WorkloadInputs) -> Edits {
    draw.mostly_as_root();
    let (name, shares, users) = pick(&mut draw.rng, &ACCOUNTS);
    let limit =
        |kind: Kind, tres: &str, value| vec![Limit { kind: kind.into(), tres: tres.into(), value }];
    let few = draw.rng.u64(1..5);
    let uid = pick(&mut draw.rng, users);
    let change = match draw.rng.u32(..9) {
        0 => Change::Association(Association {
            limits: limit(Kind::GrpTres, "cpu", few * 4),
            ..own(name, shares)
        }),
        1 => Change::Association(Association {
            limits: limit(Kind::MaxJobs, "", few),
            ..own(name, 9)
        }),
        2 => Change::Association(Association {
            limits: limit(Kind::GrpJobs, "", few),
            ..member(name, uid)
        }),
        3 => Change::Association(Association { parent: "small".into(), ..own("big", 3) }),
        4 => normal(limit(Kind::MaxTresPerUser, "gres/gpu", few.min(2))),
        5 => normal(limit(Kind::MaxJobs, "", few + 1)),
        6 => normal(limit(Kind::MaxJobsAccrue, "", few)),
        7 => {
            let [from, to] = ["before", "after"].map(|word| format!("{word}{}", draw.revision));
            let person = Change::Person(Person { name: from.clone(), ..Person::default() });
            return edits(draw.revision, [person, Change::RenamePerson(Rename { from, to })]);
        }
        _ => Change::ResetAssociation(draw.rng.u32(1..8)),
    };
    edits(draw.revision, [change])
}
