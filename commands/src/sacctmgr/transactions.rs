//! `sacctmgr show transactions`: who changed which account, user or QOS, and to what.

use muster_client::console::Exit;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Account, Association, EventsQuery, Limit, Person, Qos};
use muster_slurm::associations::Associations;
use muster_slurm::units::Time;

use super::change::{LEVELS, PREEMPT_MODES, name_of};
use super::past::{PastField, PastRequest};
use super::select::NameFilter;
use super::words::RequestWord;
use super::{NAME, SacctmgrShell, fields, limits};
use crate::queries;
use crate::table::CellValue;

#[derive(Debug, Default, PartialEq)]
struct Transaction {
    id: u64,
    time_ms: i64,
    actor: String,
    action: String,
    /// The name of what was changed.
    subject: String,
    info: String,
    account: String,
    user: String,
}

const FIELDS: &[PastField<Transaction>] = &[
    ("Acc[ounts]", "Accounts", 10, |it| (&it.account).into()),
    ("Acti[on]", "Action", 20, |it| (&it.action).into()),
    ("Acto[r]", "Actor", 10, |it| (&it.actor).into()),
    ("ID", "ID", 6, |it| it.id.into()),
    ("In[fo]", "Info", 20, |it| (&it.info).into()),
    ("T[imeStamp]", "Time", 19, |it| CellValue::time(it.time_ms)),
    ("U[sers]", "Users", 10, |it| (&it.user).into()),
    ("W[here]", "Where", 20, |it| (&it.subject).into()),
];

type Settings = Vec<(String, String)>;

fn settings<const N: usize>(own: [(&str, String); N], of_limits: &[Limit]) -> Settings {
    let limits =
        limits::kinds().map(|key| (key.kind.as_str_name().to_lowercase(), key.show(of_limits)));
    own.map(|(key, value)| (key.into(), value)).into_iter().chain(limits).collect()
}

fn optional(number: Option<impl ToString>) -> String {
    number.map(|it| it.to_string()).unwrap_or_default()
}

fn of_account(it: &Account) -> Settings {
    settings(
        [
            ("description", it.description.clone()),
            ("organization", it.organization.clone()),
            ("coordinators", it.coordinators.join(",")),
        ],
        &[],
    )
}

fn of_person(it: &Person) -> Settings {
    let own = [
        ("admin_level", name_of(&LEVELS, it.level()).into()),
        ("default_acct", it.default_account.clone()),
        ("default_wckey", it.default_wckey.clone()),
        ("wckeys", it.wckeys.join(",")),
    ];
    settings(own, &[])
}

fn of_association(it: &Association) -> Settings {
    let own = [
        ("acct", it.account.clone()),
        ("user", it.user.clone()),
        ("partition", it.partition.clone()),
        ("parent_acct", it.parent.clone()),
        ("shares", fields::shares(it)),
        ("priority", optional(it.priority)),
        ("qos", it.qos.join(",")),
        ("def_qos", it.default_qos.clone()),
        ("comment", it.comment.clone()),
    ];
    settings(own, &it.limits)
}

fn of_qos(it: &Qos) -> Settings {
    let factor = |millionths: Option<u64>| optional(millionths.map(|it| it as f64 / 1e6));
    let own = [
        ("description", it.description.clone()),
        ("flags", fields::flags(it)),
        ("grace_time", it.grace_s.to_string()),
        ("preempt", it.preempt.join(",")),
        ("preempt_mode", name_of(&PREEMPT_MODES, it.preempt_mode()).into()),
        ("preempt_exempt_time", optional(it.preempt_exempt_s)),
        ("priority", it.priority.to_string()),
        ("usage_factor", factor(it.usage_factor_millionths)),
        ("limit_factor", factor(it.limit_factor_millionths)),
    ];
    settings(own, &it.limits)
}

/// An addition with all that it sets, or a change with what differs.
fn put(entities: &str, subject: &str, old: Option<Settings>, new: Settings) -> Transaction {
    let was = |index: usize| old.as_ref().map_or("", |old| &old[index].1);
    let changed = new.iter().enumerate().filter(|(index, (_, value))| value != was(*index));
    let pairs = changed.map(|(_, (key, value))| match value.parse::<f64>() {
        _ if value.is_empty() => format!("{key}=NULL"),
        Ok(_) => format!("{key}={value}"),
        Err(_) => format!("{key}='{value}'"),
    });
    let verb = if old.is_some() { "Modify" } else { "Add" };
    plain(&format!("{verb} {entities}"), subject, &Vec::from_iter(pairs).join(", "))
}

fn plain(action: &str, subject: &str, info: &str) -> Transaction {
    Transaction {
        action: action.into(),
        subject: subject.into(),
        info: info.into(),
        ..Transaction::default()
    }
}

/// `before` is the directory to which the edit was made.
fn describe(before: &Associations, edit: &Edit) -> Transaction {
    let of = |it: Option<&Association>, transaction| {
        let (account, user) =
            it.map(|it| (it.account.clone(), it.user.clone())).unwrap_or_default();
        Transaction { account, user, ..transaction }
    };
    let of_id = |id: u32, action, info| {
        of(before.association(id), plain(action, &format!("id_assoc={id}"), info))
    };
    match edit {
        Edit::Account(it) => Transaction {
            account: it.name.clone(),
            ..put(
                "Accounts",
                &it.name,
                before.accounts.get(&it.name).map(of_account),
                of_account(it),
            )
        },
        Edit::Person(it) => Transaction {
            user: it.name.clone(),
            ..put("Users", &it.name, before.people.get(&it.name).map(of_person), of_person(it))
        },
        Edit::Association(it) => {
            let old = before.association(it.id).map(of_association);
            of(
                Some(it),
                put("Associations", &format!("id_assoc={}", it.id), old, of_association(it)),
            )
        }
        Edit::Qos(it) => put("QOS", &it.name, before.qos.get(&it.name).map(of_qos), of_qos(it)),
        Edit::RemoveAccount(name) => {
            Transaction { account: name.clone(), ..plain("Remove Accounts", name, "") }
        }
        Edit::RemovePerson(name) => {
            Transaction { user: name.clone(), ..plain("Remove Users", name, "") }
        }
        Edit::RemoveAssociation(id) => of_id(*id, "Remove Associations", ""),
        Edit::RemoveQos(name) => plain("Remove QOS", name, ""),
        Edit::ResetAssociation(id) => of_id(*id, "Modify Associations", "raw_usage=0"),
        Edit::ResetQos(name) => plain("Modify QOS", name, "raw_usage=0"),
        Edit::RenamePerson(it) => Transaction {
            user: it.from.clone(),
            ..plain("Modify Users", &it.from, &format!("name='{}'", it.to))
        },
    }
}

pub fn show(shell: &mut SacctmgrShell, words: &[RequestWord]) -> Result<(), Exit> {
    let [mut actions, mut actors, mut accounts, mut users, mut ids] = <[NameFilter; 5]>::default();
    let request = PastRequest::parse(shell, words, "Time,Action,Actor,Where,Info", |word| {
        match word {
            _ if word.has("Acti[on]") => actions.add(word.lower_list()),
            _ if word.has("Acto[r]") => actors.add(word.list()),
            _ if word.has("Acc[ounts]") => accounts.add(word.lower_list()),
            _ if word.has("U[sers]") => users.add(word.list()),
            _ if word.has("I[D]") => ids.add(word.list()),
            _ => return false,
        }
        true
    })?;
    // An edit holds a whole record. What it changed is known only from the edits before it.
    let until_ms = request.until.map(|until| until.0);
    let query =
        EventsQuery { kinds: vec!["directory_edited".into()], until_ms, ..EventsQuery::default() };
    let mut directory = Associations::default();
    let mut all = Vec::new();
    let mut id = 0;
    queries::read_events(shell.client()?, NAME, query, |logged| {
        let Some(Kind::DirectoryEdited(edits)) = logged.event.and_then(|it| it.kind) else {
            return;
        };
        let actor = logged.caller.and_then(|it| it.user).map_or("root".into(), |it| it.name);
        for edit in edits.edits.iter().filter_map(|it| it.kind.as_ref()) {
            id += 1;
            let it = Transaction {
                id,
                time_ms: logged.time_ms,
                actor: actor.clone(),
                ..describe(&directory, edit)
            };
            directory.edit(edit);
            let is_picked = request.since.is_none_or(|since| Time(it.time_ms) >= since)
                && actions.admits(&it.action.to_lowercase())
                && actors.admits(&it.actor)
                && accounts.admits(&it.account)
                && users.admits(&it.user)
                && ids.admits(&id.to_string());
            all.extend(is_picked.then_some(it));
        }
    })?;
    request.print(shell, FIELDS, &all)
}
