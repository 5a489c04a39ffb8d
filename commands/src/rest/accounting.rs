//! The routes under `/slurmdb`, which are requests to `sacct` and `sacctmgr` in another form.

use std::ffi::OsString;

use serde_json::Value as Json;

use super::fields::{self, ACCOUNT, ASSOCIATION, FieldForm, QOS, USER, words};
use super::{RestCall, RestError};
use crate::json::{self, record};
use crate::sacct;
use crate::sacctmgr::api::{self, Entry};

/// Each parameter of `jobs`, and its option of `sacct`.
const JOB_OPTIONS: [(&str, &str); 17] = [
    ("account", "--accounts="),
    ("association", "--associations="),
    ("cluster", "--clusters="),
    ("constraints", "--constraints="),
    ("groups", "--group="),
    ("job_name", "--name="),
    ("partition", "--partition="),
    ("qos", "--qos="),
    ("reason", "--reason="),
    ("state", "--state="),
    ("step", "--jobs="),
    ("start_time", "--starttime="),
    ("end_time", "--endtime="),
    ("node", "--nodelist="),
    ("users", "--user="),
    ("wckey", "--wckeys="),
    ("show_duplicates", "--duplicates"),
];

/// Each parameter of the other lists, and its word of `sacctmgr`.
const CONDITIONS: [(&str, &str); 20] = [
    ("account", "Account="),
    ("admin_level", "AdminLevel="),
    ("cluster", "Cluster="),
    ("default_account", "DefaultAccount="),
    ("default_qos", "DefaultQOS="),
    ("default_wckey", "DefaultWCKey="),
    ("description", "Description="),
    ("id", "Id="),
    ("name", "Name="),
    ("parent_account", "Parent="),
    ("partition", "Partition="),
    ("preempt_mode", "PreemptMode="),
    ("qos", "QOS="),
    ("user", "User="),
    ("with_assocs", "WithAssoc"),
    ("WithAssociations", "WithAssoc"),
    ("with_deleted", "WithDeleted"),
    ("DELETED", "WithDeleted"),
    ("Filter to only defaults", "OnlyDefaults"),
    ("Include sub acct information", "WithSubAccounts"),
];

/// The words for the parameters that were given. A word that ends in `=` takes a list.
fn translate(call: &RestCall, table: &[(&str, &str)]) -> Vec<String> {
    let word = |&(key, word): &(&str, &str)| match call.parameter(key).join(",") {
        _ if !word.ends_with('=') => call.is_set(key).then(|| word.into()),
        list if list.is_empty() => None,
        time if key.ends_with("_time") && time.parse::<u64>().is_ok() => {
            Some(format!("{word}uts{time}"))
        }
        list => Some(format!("{word}{list}")),
    };
    table.iter().filter_map(word).collect()
}

pub fn jobs(call: &mut RestCall) -> Result<(), RestError> {
    if call.parameter("node").iter().any(|it| it.contains('/')) {
        return Err(RestError::invalid("node must be a list of nodes"));
    }
    let mut options = translate(call, &JOB_OPTIONS);
    options.extend(call.parameter("users").is_empty().then(|| "--allusers".into()));
    options.extend(call.is_set("skip_steps").then(|| "--allocations".into()));
    options.extend((!call.name.is_empty()).then(|| format!("--jobs={}", call.name)));
    let options = Vec::from_iter(options.into_iter().map(OsString::from));
    let caller = call.envelope.client.uid;
    sacct::records(&mut call.client(), caller, &options, |records| {
        call.list(json::plain("jobs"), records)
    })?
}

fn find(call: &RestCall, entity: &str) -> Result<Vec<Json>, RestError> {
    let mut conditions = translate(call, &CONDITIONS);
    conditions.extend((!call.name.is_empty()).then(|| format!("Name={}", call.name)));
    Ok(api::run(call.client(), "show", entity, &conditions)?.records)
}

/// As in slurmrestd, a name that is not found gives an empty list and a warning.
fn show(call: &mut RestCall, key: &'static str) -> Result<(), RestError> {
    let records = find(call, key)?;
    if records.is_empty() && !call.name.is_empty() {
        call.warn(format!("{} was not found", call.name));
    }
    call.list(json::plain(key), records)
}

pub fn accounts(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "accounts")
}

pub fn users(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "users")
}

pub fn associations(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "associations")
}

pub fn qos(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "qos")
}

pub fn clusters(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "clusters")
}

pub fn tres(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "TRES")
}

pub fn wckeys(call: &mut RestCall) -> Result<(), RestError> {
    show(call, "wckeys")
}

fn text(record: &Json, key: &str) -> String {
    words(&record[key]).concat()
}

/// Adds or changes the records in the body's lists.
pub fn put_records(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let each = |key: &str| body[key].as_array().into_iter().flatten();
    let mut entries = Vec::new();
    for it in each("qos") {
        entries.push((Entry::Qos(text(it, "name")), fields::settings(QOS, it)?));
    }
    for it in each("accounts") {
        entries.push((Entry::Account(text(it, "name")), fields::settings(ACCOUNT, it)?));
    }
    for it in each("users") {
        entries.push((Entry::User(text(it, "name")), fields::settings(USER, it)?));
    }
    for it in each("associations") {
        let [account, user, partition] = ["account", "user", "partition"].map(|key| text(it, key));
        let mut settings = fields::settings(ASSOCIATION, it)?;
        settings.extend(
            (it["is_default"] == true && !user.is_empty())
                .then(|| format!("DefaultAccount={account}")),
        );
        entries.push((Entry::Association { account, user, partition }, settings));
    }
    if entries.is_empty() {
        return Err(RestError::invalid("the body lists no accounts, associations, qos or users"));
    }
    api::put(call.client(), &entries)?;
    call.document(Json::Null)
}

/// The keys of `association` are named as `sacctmgr`'s settings are.
fn shared_settings(condition: &Json) -> Result<Vec<String>, RestError> {
    let mut settings = Vec::new();
    for (key, value) in condition["association"].as_object().into_iter().flatten() {
        let text = FieldForm::of(value).text(key, value)?.filter(|text| !text.is_empty());
        settings.extend(text.map(|text| format!("{key}={text}")));
    }
    Ok(settings)
}

pub fn add_accounts(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let condition = &body["association_condition"];
    let mut given =
        [shared_settings(condition)?, fields::settings(ACCOUNT, &body["account"])?].concat();
    given.push(format!("Names={}", words(&condition["accounts"]).join(",")));
    let report = api::run(call.client(), "add", "account", &given)?.report;
    call.document(record!("added_accounts" => report))
}

pub fn add_users(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    let condition = &body["association_condition"];
    let mut given = [shared_settings(condition)?, fields::settings(USER, &body["user"])?].concat();
    for key in ["users", "accounts", "partitions", "wckeys"]
        .into_iter()
        .filter(|key| !words(&condition[key]).is_empty())
    {
        given.push(format!("{key}={}", words(&condition[key]).join(",")));
    }
    let report = api::run(call.client(), "add", "user", &given)?.report;
    call.document(record!("added_users" => report))
}

/// Gives the names of what was removed.
fn delete(call: &RestCall, entity: &str) -> Result<Vec<String>, RestError> {
    let report =
        api::run(call.client(), "delete", entity, &[format!("Name={}", call.name)])?.report;
    Ok(report.lines().filter_map(|line| line.strip_prefix("  ")).map(String::from).collect())
}

pub fn delete_account(call: &mut RestCall) -> Result<(), RestError> {
    call.document(record!("removed_accounts" => delete(call, "account")?))
}

pub fn delete_user(call: &mut RestCall) -> Result<(), RestError> {
    delete(call, "user")?;
    call.document(Json::Null)
}

pub fn delete_qos(call: &mut RestCall) -> Result<(), RestError> {
    call.document(record!("removed_qos" => delete(call, "qos")?))
}

pub fn delete_associations(call: &mut RestCall) -> Result<(), RestError> {
    if ["account", "id", "user"].iter().all(|key| call.parameter(key).is_empty()) {
        return Err(RestError::invalid("give an account, a user or an id"));
    }
    let mut removed = Vec::new();
    // The deepest comes last in the list, and goes first.
    for it in find(call, "associations")?.iter().rev() {
        let [cluster, account, user, partition] =
            ["cluster", "account", "user", "partition"].map(|key| text(it, key));
        let (entity, conditions) = match &*user {
            "" => ("account", vec![format!("Name={account}")]),
            _ => (
                "user",
                vec![
                    format!("Name={user}"),
                    format!("Account={account}"),
                    format!("Partition={partition}"),
                ],
            ),
        };
        api::run(call.client(), "delete", entity, &conditions)?;
        removed.push(format!("C = {cluster:10} A = {account:10} U = {user:9}"));
    }
    call.document(record!("removed_associations" => removed))
}
