//! `sacctmgr add`.

use muster_client::console::Exit;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Person, Qos};
use muster_slurm::associations::ROOT;
use muster_slurm::limits::ASSOCIATIONS;
use muster_slurm::syntax::duration;

use super::change::{ChangeableEntity, EntityChange, LEVELS, PREEMPT_MODES, name_of};
use super::draft::{AssociationsDraft, DraftOutcome, association};
use super::select::EntityFilter;
use super::words::{AssignmentSign, RequestWord, SacctmgrEntity, complaint};
use super::{change, fields, limits};

const NOTHING: &str = "Nothing new added.";

#[derive(Default)]
struct AddRequest {
    names: Vec<String>,
    /// The accounts to add a user to.
    accounts: Vec<String>,
    partitions: Vec<String>,
    changes: Vec<EntityChange>,
}

pub fn plan(
    draft: &mut AssociationsDraft,
    entity: SacctmgrEntity,
    words: &[RequestWord],
) -> Result<DraftOutcome, Exit> {
    if entity == SacctmgrEntity::Coordinator {
        return coordinators(draft, &EntityFilter::parse(words, entity)?);
    }
    let mut request = AddRequest::default();
    let mut settings = Vec::new();
    for word in words {
        let is_name = word.sign == AssignmentSign::Bare || word.has("N[ames]");
        match entity {
            SacctmgrEntity::User if is_name || word.has("U[sers]") => {
                request.names.extend(word.list())
            }
            SacctmgrEntity::User if word.has("Ac[counts] Acct") => {
                request.accounts.extend(word.lower_list())
            }
            SacctmgrEntity::User if word.has("Pa[rtitions]") => {
                request.partitions.extend(word.list())
            }
            SacctmgrEntity::Account if word.has("A[ccounts] Acct") => {
                request.names.extend(word.lower_list())
            }
            _ if is_name => request.names.extend(word.lower_list()),
            _ if word.has("C[lusters]") => {
                if let Some(other) = word.lower_list().iter().find(|it| *it != draft.cluster) {
                    return Err(missing("This cluster", other));
                }
            }
            _ => settings.push(*word),
        }
    }
    request.changes = change::all(&settings, entity, draft.before)?;
    if request.changes.iter().any(|change| matches!(change, EntityChange::NewName(_))) {
        return Err(complaint("Only modify takes NewName."));
    }
    if request.names.is_empty() {
        let kind = format!("{entity:?}").to_lowercase();
        return Err(complaint(format_args!("Need name of {kind} to add.")));
    }
    match entity {
        SacctmgrEntity::Account => accounts(draft, &request),
        SacctmgrEntity::User => users(draft, request),
        SacctmgrEntity::Qos => qos(draft, &request),
        // Set-up scripts begin with this, so it succeeds.
        _ if request.names == [draft.cluster] => {
            let root = draft.before.own(ROOT).cloned().unwrap_or_default();
            draft.put_association(root.with(&request.changes));
            draft.say(format!(" This cluster {} already exists.  Not adding.", draft.cluster));
            Ok(DraftOutcome::Ready)
        }
        _ => Err(complaint(format_args!("These accounts serve one cluster, {}.", draft.cluster))),
    }
}

pub fn missing(what: &str, name: &str) -> Exit {
    complaint(format_args!("{what} '{name}' doesn't exist."))
}

fn accounts(
    draft: &mut AssociationsDraft,
    AddRequest { names, changes, .. }: &AddRequest,
) -> Result<DraftOutcome, Exit> {
    let own = Association { parent: ROOT.into(), ..association("", "", "") }.with(changes);
    if draft.before.own(&own.parent).is_none() {
        let parent = &own.parent;
        let cluster = draft.cluster;
        return Err(complaint(format_args!(
            "Parent account '{parent}' doesn't exist on cluster {cluster}"
        )));
    }
    let new =
        Vec::from_iter(names.iter().filter(|name| !draft.before.accounts.contains_key(*name)));
    if new.is_empty() {
        return Ok(draft.nothing(NOTHING));
    }
    for &name in &new {
        draft.put_account(name, &own.parent, changes);
        draft.put_association(Association { account: name.clone(), ..own.clone() });
    }
    let description = "Account Name".into();
    let organization = "Parent/Account Name".into();
    let shown = Account { description, organization, ..Account::default() }.with(changes);
    draft.list("Adding Account(s)", &new);
    let texts = [("Description", shown.description), ("Organization", shown.organization)];
    draft.list("Settings", lines(texts, 16));
    let cluster = draft.cluster;
    draft.list("Associations", new.iter().map(|name| format!("A = {name:10} C = {cluster:10}")));
    if changes.iter().any(|change| !change.is_personal()) {
        draft.list("Settings", settings(&own));
    }
    Ok(DraftOutcome::Ready)
}

fn users(draft: &mut AssociationsDraft, mut request: AddRequest) -> Result<DraftOutcome, Exit> {
    let shown = Person::default().with(&request.changes);
    let default = Some(&shown.default_account).filter(|name| !name.is_empty());
    if request.accounts.is_empty() {
        request.accounts.extend(default.cloned());
    }
    if request.partitions.is_empty() {
        request.partitions.push(String::new());
    }
    let AddRequest { names, accounts, partitions, changes } = &request;
    let is_known = |name| draft.before.people.contains_key(name);
    if accounts.is_empty() && (shown.wckeys.is_empty() || !names.iter().all(is_known)) {
        return Err(complaint("Need name of account to add user to."));
    }
    if let Some(name) = accounts.iter().chain(default).find(|it| draft.before.own(it).is_none()) {
        return Err(missing("This account", name));
    }
    if names.len().saturating_mul(accounts.len()).saturating_mul(partitions.len()) > ASSOCIATIONS {
        return Err(complaint(format_args!("There may be {ASSOCIATIONS} associations.")));
    }
    let template = association("", "", "").with(changes);
    let mut added = Vec::new();
    for user in names {
        draft.put_person(user, changes);
        for (account, partition) in
            accounts.iter().flat_map(|a| partitions.iter().map(move |p| (a, p)))
        {
            if draft.after.find(account, user, partition).is_some() {
                continue;
            }
            let place =
                if partition.is_empty() { "".into() } else { format!(" P = {partition:10}") };
            added.push(format!("U = {user:9} A = {account:10} C = {:10}{place}", draft.cluster));
            let account = account.clone();
            let user = user.clone();
            let partition = partition.clone();
            draft.put_association(Association { account, user, partition, ..template.clone() });
        }
    }
    let mut wckeys = Vec::new();
    for user in names {
        let had = draft.before.people.get(user).map_or(&[][..], |it| &it.wckeys);
        let new = shown.wckeys.iter().filter(|key| !had.contains(key));
        wckeys.extend(new.map(|key| format!("C = {:10} W = {key:10} U = {user:9}", draft.cluster)));
    }
    if added.is_empty() && wckeys.is_empty() {
        return Ok(draft.nothing(NOTHING));
    }
    // If a default account was given and the user is not in it, the leader refuses the change.
    if default.is_none() {
        draft.settle_default_accounts();
    }
    let before = draft.before;
    draft.list("Adding User(s)", names.iter().filter(|name| !before.people.contains_key(*name)));
    let level = if shown.level == 0 { "" } else { name_of(&LEVELS, shown.level()) };
    let personal = [("Default Account", shown.default_account), ("Admin Level", level.into())];
    draft.list("Settings =", lines(personal, 16));
    draft.list("Associations =", added);
    draft.list("Wckey(s)", wckeys);
    draft.say(" Non Default Settings");
    settings(&template).iter().for_each(|line| draft.say(format_args!("  {line}")));
    Ok(DraftOutcome::Ready)
}

fn qos(
    draft: &mut AssociationsDraft,
    AddRequest { names, changes, .. }: &AddRequest,
) -> Result<DraftOutcome, Exit> {
    let new = Vec::from_iter(names.iter().filter(|name| !draft.before.qos.contains_key(*name)));
    let Some(last) = new.last() else { return Ok(draft.nothing(NOTHING)) };
    new.iter().for_each(|name| draft.put_qos(name, changes));
    draft.list("Adding QOS(s)", &new);
    let qos = Qos { description: last.to_string(), ..Qos::default() }.with(changes);
    let unless_0 = |number: u32| if number == 0 { String::new() } else { number.to_string() };
    let mode = if qos.preempt_mode == 0 { "" } else { name_of(&PREEMPT_MODES, qos.preempt_mode()) };
    let factor = |millionths: Option<u64>| {
        millionths.map(|it| format!("{:.4}", it as f64 / 1e6)).unwrap_or_default()
    };
    let mut all = lines([("Description", qos.description.clone())], 15);
    all.extend(lines([("Flags", fields::flags(&qos)), ("GraceTime", unless_0(qos.grace_s))], 25));
    let label = |key: &limits::LimitKeyword| match key.kind {
        Kind::MaxJobs | Kind::MaxJobsAccrue | Kind::MaxSubmitJobs => key.label() + "PerUser",
        Kind::MaxTres | Kind::MaxTresMins | Kind::MinTres => key.label() + "PerJob",
        _ => key.label(),
    };
    all.extend(lines(limits::kinds().map(|key| (label(key), key.show(&qos.limits))), 25));
    let rest = [
        ("Preempt", qos.preempt.join(",")),
        ("PreemptMode", mode.to_uppercase()),
        (
            "PreemptExemptTime",
            qos.preempt_exempt_s.map(|it| duration::padded(it.into())).unwrap_or_default(),
        ),
        ("Priority", unless_0(qos.priority)),
        ("UsageFactor", factor(qos.usage_factor_millionths)),
        ("LimitFactor", factor(qos.limit_factor_millionths)),
    ];
    all.extend(lines(rest, 25));
    draft.list("Settings", all);
    Ok(DraftOutcome::Ready)
}

fn coordinators(
    draft: &mut AssociationsDraft,
    EntityFilter { accounts, users, .. }: &EntityFilter,
) -> Result<DraftOutcome, Exit> {
    if !accounts.is_given() || !users.is_given() {
        return Err(complaint("You need to specify an account list and a user list here."));
    }
    if let Some(name) = users.iter().find(|name| !draft.before.people.contains_key(*name)) {
        return Err(missing("This user", name));
    }
    for account in accounts.iter() {
        draft.before.own(account).ok_or_else(|| missing("This account", account))?;
        users.iter().for_each(|user| draft.set_coordinator(account, user, true));
    }
    draft.list("Adding Coordinator User(s)", users.iter());
    draft.list("To Account(s) and all sub-accounts", accounts.iter());
    Ok(DraftOutcome::Ready)
}

/// Gives a line for each setting of an association.
pub fn settings(association: &Association) -> Vec<String> {
    let shares = fields::shares(association);
    let mut all = lines((shares != "1").then_some(("Fairshare", shares)), 14);
    all.extend(lines(limits::kinds().map(|key| (key.label(), key.show(&association.limits))), 14));
    let rest = [
        ("Comment", association.comment.clone()),
        ("Parent", association.parent.clone()),
        ("Priority", association.priority.map(|it| it.to_string()).unwrap_or_default()),
        ("QOS", association.qos.join(",")),
        ("DefQOS", association.default_qos.clone()),
    ];
    all.extend(lines(rest, 14));
    all
}

/// Leaves out the pairs without a value.
fn lines(pairs: impl IntoIterator<Item = (impl AsRef<str>, String)>, width: usize) -> Vec<String> {
    let set = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    set.map(|(key, value)| format!("{:width$}= {value}", key.as_ref())).collect()
}
