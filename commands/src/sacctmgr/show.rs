//! `sacctmgr show`: the rows and the default columns of each entity.

use std::collections::{BTreeMap, BTreeSet};

use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Association};
use muster_slurm::associations::{Associations, NORMAL, ROOT, parent_account};
use serde_json::Value as Json;

use super::fields::{EntityField, EntityRow, ListedTres};
use super::select::EntityFilter;
use super::words::{RequestWord, SacctmgrEntity};
use super::{NAME, SacctmgrShell, fields};
use crate::accounting::association_tree::depths;
use crate::accounting::columns::AccountingColumns;
use crate::accounting::qos_ids::QosIds;
use crate::host::users;
use crate::json::directory::DirectoryRecords;
use crate::json::{TresIds, record};
use crate::options::set;
use crate::views::controllers::leader;
use crate::{json, output};

const ASSOCIATION: &str = "Cluster,Account,User,Partition,Share,Priority,GrpJobs,GrpTRES,GrpSubmit,\
    GrpWall,GrpTRESMins,MaxJobs,MaxTRES,MaxTRESPerNode,MaxSubmit,MaxWall,MaxTRESMins,QOS,DefaultQOS,\
    GrpTRESRunMins";
const OF_ACCOUNT: &str = "Cluster,ParentName,User,Share,Priority,GrpJobs,GrpNodes,GrpCPUs,GrpMem,\
    GrpSubmit,GrpWall,GrpCPUMins,MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,DefaultQOS";
const OF_USER: &str = "Cluster,Account,Partition,Share,Priority,MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,\
    MaxWall,MaxCPUMins,QOS,DefaultQOS";
const CLUSTER: &str = "Cluster,ControlHost,ControlPort,RPC,Share,GrpJobs,GrpTRES,GrpSubmit,MaxJobs,\
    MaxTRES,MaxSubmit,MaxWall,QOS,DefaultQOS";
const QOS: &str = "Name,Priority,GraceTime,Preempt,PreemptExemptTime,PreemptMode,Flags%40,UsageThres,\
    UsageFactor,GrpTRES,GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall,MaxTRES,MaxTRESPerNode,\
    MaxTRESMins,MaxWall,MaxTRESPU,MaxJobsPU,MaxSubmitPU,MaxTRESPA,MaxTRESRunMinsPA,MaxTRESRunMinsPU,\
    MaxJobsPA,MaxSubmitPA,MinTRES";

#[derive(Default)]
struct ShowSwitches {
    formats: Vec<String>,
    associations: bool,
    coordinators: bool,
    tree: bool,
    own_only: bool,
    raw_qos: bool,
    defaults_only: bool,
    subaccounts: bool,
    deleted: bool,
    wckeys: bool,
}

impl ShowSwitches {
    /// Applies the word if it is a switch or a format, and returns whether it was.
    fn take(&mut self, word: &RequestWord) -> bool {
        let switches = [
            ("WithA[ssociations]", &mut self.associations),
            ("WithC[oordinators]", &mut self.coordinators),
            ("Tree", &mut self.tree),
            ("WOPL[imits]", &mut self.own_only),
            ("WithR[awQOSLevel]", &mut self.raw_qos),
            ("OnlyD[efaults]", &mut self.defaults_only),
            ("WithS[ubAccounts]", &mut self.subaccounts),
            ("WithD[eleted]", &mut self.deleted),
            ("WithW[CKeys]", &mut self.wckeys),
        ];
        if let Some((_, switch)) = switches.into_iter().find(|(names, _)| word.is(names)) {
            *switch = true;
        } else if word.has("Fo[rmat]") {
            self.formats.push(word.value.into());
        } else {
            return false;
        }
        true
    }

    fn format(&self, entity: SacctmgrEntity) -> String {
        if !self.formats.is_empty() {
            return self.formats.join(",");
        }
        let (own, associated) = match entity {
            SacctmgrEntity::Account => ("Account,Descr,Org", OF_ACCOUNT),
            SacctmgrEntity::User => ("User,DefaultAccount,Admin", OF_USER),
            SacctmgrEntity::Coordinator => return "User,Coordinators".into(),
            SacctmgrEntity::Association => return ASSOCIATION.into(),
            SacctmgrEntity::Cluster => return CLUSTER.into(),
            SacctmgrEntity::Qos => return QOS.into(),
            SacctmgrEntity::Tres => return "Type,Name%15,ID".into(),
            SacctmgrEntity::Wckey => return "WCKey,Cluster,User".into(),
            SacctmgrEntity::Problem => return "Cluster,Account,User,Problem".into(),
        };
        let more = [
            (self.associations, associated),
            (self.coordinators, "Coordinators"),
            (self.wckeys, "DefaultWCKey,WCKeys"),
        ];
        more.iter().filter(|it| it.0).fold(own.into(), |list, (_, more)| format!("{list},{more}"))
    }
}

pub fn run(
    shell: &mut SacctmgrShell,
    entity: SacctmgrEntity,
    mut words: Vec<RequestWord>,
) -> Result<(), Exit> {
    let mut switches = ShowSwitches::default();
    words.retain(|word| !switches.take(word));
    if let Some(word) = words.iter().find(|word| word.is("WithF[ed] WOPI[nfo]")) {
        return Err(Exit::error(format_args!("{word} is not supported")));
    }
    let mut filter = EntityFilter::parse(&words, entity)?;
    filter.with_subaccounts = switches.subaccounts;
    let columns =
        AccountingColumns::choose(&switches.format(entity), shell.column_options.mode, |name| {
            let unknown = || Exit::silent(1).and_bare(format_args!("Unknown field '{name}'"));
            let (field, heading, width) = EntityField::named(name).ok_or_else(unknown)?;
            let width = if switches.tree && heading == fields::ACCOUNT { -20 } else { width };
            Ok((field, heading, width))
        })?;
    let (cluster, directory) = &shell.directory_with(switches.deleted)?;
    let qos_ids = &match entity {
        SacctmgrEntity::Qos if switches.deleted => QosIds::of(&shell.directory()?.1),
        _ => QosIds::of(directory),
    };
    let blank = EntityRow {
        directory,
        cluster,
        qos_ids,
        inherits: !switches.own_only,
        raw_qos: switches.raw_qos,
        indent: 0,
        account: None,
        person: None,
        association: None,
        qos: None,
        tres: None,
        wckey: None,
        problem: None,
        control: None,
    };
    let needs_nodes = shell.json || entity == SacctmgrEntity::Tres;
    let answer =
        if needs_nodes { shell.load(Subject::Cluster(<_>::default()))? } else { Answer::default() };
    let ids = TresIds::of(&answer);
    let controllers = if entity == SacctmgrEntity::Cluster {
        shell.client()?.known_controllers()?
    } else {
        Vec::new()
    };
    let rows = match entity {
        SacctmgrEntity::Cluster => {
            let control = leader(&controllers).and_then(|it| it.address.rsplit_once(':'));
            let row = EntityRow { association: directory.own(ROOT), control, ..blank };
            Vec::from_iter(filter.clusters.admits(cluster).then_some(row))
        }
        SacctmgrEntity::Qos => {
            let mut all = Vec::from_iter(directory.qos.values().filter(|qos| filter.has_qos(qos)));
            all.sort_by_key(|qos| qos.name != NORMAL);
            all.into_iter().map(|qos| EntityRow { qos: Some(qos), ..blank }).collect()
        }
        SacctmgrEntity::Tres => {
            let all = ids.names().filter_map(|full_name| {
                let id = ids.id(full_name) as u64;
                let (kind, name) = full_name.split_once('/').unwrap_or((full_name, ""));
                let is_picked = filter.types.admits(kind)
                    && filter.qos.admits(name)
                    && filter.ids.admits(&id.to_string());
                let tres = Some(ListedTres { id, full_name, kind, name });
                is_picked.then_some(EntityRow { tres, ..blank })
            });
            all.collect()
        }
        SacctmgrEntity::Wckey => {
            let people = directory.people.values().filter(|it| filter.has_person(it));
            let all = people.flat_map(|person| person.wckeys.iter().map(move |key| (person, key)));
            let picked = all.filter(|(_, key)| filter.wckeys.admits(key));
            picked
                .map(|(person, key)| EntityRow { person: Some(person), wckey: Some(key), ..blank })
                .collect()
        }
        SacctmgrEntity::Problem => problems(&filter, blank),
        _ => members(entity, &filter, &switches, blank),
    };
    if shell.json {
        let records = DirectoryRecords { directory, cluster, ids: &ids };
        let (key, records) =
            as_json(entity, &rows, &records, || records.cluster(&answer, &controllers));
        return match &mut shell.kept {
            Some(kept) => set(&mut kept.records, records),
            None => output::print(&output::style(NAME), 0, |page| {
                json::write(page, &answer, json::plain(key), records)
            }),
        };
    }
    output::print(&output::style(NAME), 0, |page| {
        if !shell.column_options.no_header {
            columns.headings(page)?;
        }
        rows.iter().try_for_each(|row| columns.row(page, |field| field.value(row)))
    })
}

/// The key of the list, and its records. The rows of one account or user make one record.
fn as_json<'a>(
    entity: SacctmgrEntity,
    rows: &[EntityRow<'a>],
    records: &DirectoryRecords<'a>,
    cluster: impl Fn() -> Json,
) -> (&'static str, Vec<Json>) {
    let each =
        |record: &dyn Fn(&EntityRow<'a>) -> Option<Json>| rows.iter().filter_map(record).collect();
    let owners =
        rows.chunk_by(|a, b| (a.account, a.person) == (b.account, b.person)).filter_map(|rows| {
            let associations = || rows.iter().filter_map(|row| row.association);
            let account = rows[0].account.map(|it| records.account(it, associations()));
            account.or_else(|| Some(records.user(rows[0].person?, associations())))
        });
    match entity {
        SacctmgrEntity::Account => ("accounts", owners.collect()),
        SacctmgrEntity::User | SacctmgrEntity::Coordinator => ("users", owners.collect()),
        SacctmgrEntity::Association => {
            ("associations", each(&|row| Some(records.association(row.association?))))
        }
        SacctmgrEntity::Cluster => ("clusters", each(&|_| Some(cluster()))),
        SacctmgrEntity::Qos => ("qos", each(&|row| Some(records.qos(row.qos?, row.qos_ids)))),
        SacctmgrEntity::Wckey => {
            ("wckeys", each(&|row| Some(records.wckey(row.person?, row.wckey?))))
        }
        SacctmgrEntity::Tres => {
            ("TRES", each(&|row| Some(records.ids.amount(row.tres?.full_name, 0))))
        }
        SacctmgrEntity::Problem => (
            "problems",
            each(&|row| {
                Some(
                    record!("account" => row.account.map(|it| &*it.name), "user" => row.person.map(|it| &*it.name), "problem" => row.problem),
                )
            }),
        ),
    }
}

/// The accounts and users under which no job can run.
fn problems<'a>(filter: &EntityFilter, blank: EntityRow<'a>) -> Vec<EntityRow<'a>> {
    let directory = blank.directory;
    let parents = BTreeSet::from_iter(directory.associations().map(parent_account));
    let members = BTreeSet::from_iter(directory.associations().map(|it| &it.user));
    let accounts =
        directory.accounts.values().filter(|it| filter.has_account(it) && !filter.users.is_given());
    let empty = accounts.filter(|it| !parents.contains(&it.name)).map(|account| EntityRow {
        account: Some(account),
        association: directory.own(&account.name),
        problem: Some("Account has no users"),
        ..blank
    });
    let people =
        directory.people.values().filter(|it| filter.has_person(it) && !filter.accounts.is_given());
    let stranded = people.filter_map(|person| {
        let problem = match () {
            _ if users::uid(&person.name).is_none() => "User does not have a uid",
            _ if !members.contains(&person.name) => "User has no Associations",
            _ => return None,
        };
        Some(EntityRow { person: Some(person), problem: Some(problem), ..blank })
    });
    empty.chain(stranded).collect()
}

/// The rows of associations, accounts or users. With `withassoc`, an account or user has a row for
/// each of its associations.
fn members<'a>(
    entity: SacctmgrEntity,
    filter: &EntityFilter,
    switches: &ShowSwitches,
    blank: EntityRow<'a>,
) -> Vec<EntityRow<'a>> {
    let directory: &'a Associations = blank.directory;
    let mut picked = filter.associations(directory, blank.cluster);
    if switches.defaults_only {
        picked.retain(|association| {
            directory
                .people
                .get(&association.user)
                .is_some_and(|p| p.default_account == association.account)
        });
    }
    let rows = picked.iter().zip(depths(&picked)).map(|(&association, depth)| EntityRow {
        association: Some(association),
        indent: if switches.tree { depth } else { 0 },
        ..blank
    });
    let owner = |association: &'a Association| {
        if entity == SacctmgrEntity::Account { &association.account } else { &association.user }
    };
    if entity == SacctmgrEntity::Association {
        return rows.collect();
    }
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    rows.for_each(|row| by_owner.entry(row.association.map(owner)).or_default().push(row));
    let owners = match entity {
        SacctmgrEntity::Account => {
            let accounts = directory.accounts.values().filter(|it| filter.has_account(it));
            Vec::from_iter(accounts.map(|it| (&it.name, Some(it), None)))
        }
        _ => {
            let people = directory.people.values().filter(|it| filter.has_person(it));
            people.map(|it| (&it.name, None, Some(it))).collect()
        }
    };
    let coordinates = |name| {
        directory
            .accounts
            .keys()
            .any(|account| filter.accounts.admits(account) && directory.coordinates(name, account))
    };
    let mut all = Vec::new();
    for (name, account, person) in owners {
        let alone = EntityRow { account, person, ..blank };
        match by_owner.remove(&Some(name)) {
            _ if entity == SacctmgrEntity::Coordinator => {
                all.extend(coordinates(name).then_some(alone))
            }
            Some(rows) if switches.associations => {
                all.extend(rows.into_iter().map(|row| EntityRow { account, person, ..row }))
            }
            None if filter.narrows(entity) || switches.subaccounts => {}
            _ => all.push(alone),
        }
    }
    all
}
