//! `sacctmgr`'s requests as functions, for the REST API.

use muster_client::BlockingClient;
use muster_client::console::Exit;
use muster_proto::v1::Association;
use muster_proto::v1::qos::Flag;
use muster_slurm::associations::ROOT;
use serde_json::Value as Json;

use super::SacctmgrShell;
use super::change::{self, ChangeableEntity};
use super::draft::{AssociationsDraft, DraftOutcome, association};
use super::words::{RequestWord, SacctmgrEntity};

/// What a request would have printed. It is empty if the request had no effect.
#[derive(Default)]
pub struct Outcome {
    pub report: String,
    pub records: Vec<Json>,
}

pub enum Entry {
    Account(String),
    User(String),
    Qos(String),
    Association { account: String, user: String, partition: String },
}

/// A QOS's flag as the setting `Flags` spells it.
pub fn flag_name(flag: Flag) -> &'static str {
    change::name_of(&change::FLAGS, flag)
}

fn with_shell(
    client: BlockingClient,
    request: impl FnOnce(&mut SacctmgrShell) -> Result<(), Exit>,
) -> Result<Outcome, Exit> {
    let kept = Some(Outcome::default());
    let mut shell = SacctmgrShell {
        immediate: true,
        json: true,
        client: Some(client),
        kept,
        ..SacctmgrShell::default()
    };
    request(&mut shell)?;
    Ok(shell.kept.unwrap_or_default())
}

/// `verb` is `show`, `add` or `delete`.
pub fn run(
    client: BlockingClient,
    verb: &str,
    entity: &str,
    conditions: &[String],
) -> Result<Outcome, Exit> {
    let words = Vec::from_iter([entity].into_iter().chain(conditions.iter().map(String::as_str)));
    with_shell(client, |shell| shell.request(verb, &words))
}

/// Adds or changes each entry with its `KEY=VALUE` settings, all together or not at all.
pub fn put(client: BlockingClient, entries: &[(Entry, Vec<String>)]) -> Result<Outcome, Exit> {
    with_shell(client, |shell| {
        shell.commit(|draft| {
            entries.iter().try_for_each(|(entry, settings)| put_one(draft, entry, settings))?;
            draft.settle_default_accounts();
            Ok(DraftOutcome::Ready)
        })
    })
}

fn put_one(draft: &mut AssociationsDraft, entry: &Entry, settings: &[String]) -> Result<(), Exit> {
    let words = Vec::from_iter(settings.iter().map(|it| RequestWord::new(it)));
    let (account, user, partition) = match entry {
        Entry::Qos(name) => {
            let changes = change::all(&words, SacctmgrEntity::Qos, &draft.after)?;
            draft.put_qos(&name.to_ascii_lowercase(), &changes);
            return Ok(());
        }
        Entry::User(name) => {
            let changes = change::all(&words, SacctmgrEntity::User, &draft.after)?;
            draft.put_person(name, &changes);
            return Ok(());
        }
        Entry::Account(account) => (account.to_ascii_lowercase(), "", ""),
        Entry::Association { account, user, partition } => {
            (account.to_ascii_lowercase(), &**user, &**partition)
        }
    };
    let entity = if user.is_empty() { SacctmgrEntity::Account } else { SacctmgrEntity::User };
    let changes = change::all(&words, entity, &draft.after)?;
    let parent = if user.is_empty() { ROOT } else { "" }.into();
    let new = Association { parent, ..association(&account, user, partition) };
    let changed =
        draft.after.find(&account, user, partition).cloned().unwrap_or(new).with(&changes);
    match user {
        "" => draft.put_account(&account, &changed.parent, &changes),
        _ => draft.put_person(user, &changes),
    }
    draft.put_association(changed);
    Ok(())
}
