//! Accounts, users, associations, QOS and shares, as `sacctmgr` and `sshare` give them.

use std::collections::BTreeMap;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::person::Level;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{
    Account, Answer, Association, ControllerStatus, Limit, Person, PreemptMode, Qos, ShareView,
};
use muster_slurm::associations::{Associations, ROOT, has_flag, parent_account};
use serde_json::Value as Json;

use super::values::{NO_LIST, infinite, limit, record};
use super::{TresIds, flags, number, text};
use crate::accounting::association_tree::PARENT_SHARES;
use crate::accounting::qos_ids::QosIds;
use crate::table::CellValue;
use crate::views::controllers::leader;
use crate::views::node::DisplayedNode;
use crate::views::tres::DisplayedTres;

pub const QOS_FLAGS: [(Flag, &str); 9] = [
    (Flag::PartitionMinNodes, "PARTITION_MINIMUM_NODE"),
    (Flag::PartitionMaxNodes, "PARTITION_MAXIMUM_NODE"),
    (Flag::PartitionTimeLimit, "PARTITION_TIME_LIMIT"),
    (Flag::NoReserve, "NO_RESERVE"),
    (Flag::RequiresReservation, "REQUIRED_RESERVATION"),
    (Flag::DenyOnLimit, "DENY_LIMIT"),
    (Flag::OverPartQos, "OVERRIDE_PARTITION_QOS"),
    (Flag::NoDecay, "NO_DECAY"),
    (Flag::UsageFactorSafe, "USAGE_FACTOR_SAFE"),
];

/// The number of Slurm 24.11's protocol.
const RPC_VERSION: u32 = 10752;

pub struct DirectoryRecords<'a> {
    pub directory: &'a Associations,
    pub cluster: &'a str,
    pub ids: &'a TresIds,
}

/// Some limits, which give their values in the schema's two forms.
struct LimitValues<'a>(Vec<&'a Limit>, &'a TresIds);

impl LimitValues<'_> {
    fn count(&self, kind: Kind) -> Json {
        limit(self.0.iter().find(|it| it.kind() == kind).map(|it| it.value))
    }

    fn tres(&self, kind: Kind) -> Json {
        let Self(limits, ids) = self;
        ids.limits(limits, kind).into_iter().map(|(name, value)| ids.amount(name, value)).collect()
    }
}

impl<'a> DirectoryRecords<'a> {
    fn brief(&self, association: &Association) -> Json {
        record!(
            "account" => &*association.account,
            "cluster" => self.cluster,
            "id" => association.id,
            "partition" => &*association.partition,
            "user" => &*association.user,
        )
    }

    fn briefs(&self, associations: impl IntoIterator<Item = &'a Association>) -> Json {
        associations.into_iter().map(|it| self.brief(it)).collect()
    }

    pub fn account(
        &self,
        account: &Account,
        associations: impl IntoIterator<Item = &'a Association>,
    ) -> Json {
        let coordinators = account.coordinators.iter().map(|name| coordinator(name));
        record!(
            "associations" => self.briefs(associations),
            "coordinators" => Vec::from_iter(coordinators),
            "description" => &*account.description,
            "flags" => NO_LIST,
            "name" => &*account.name,
            "organization" => &*account.organization,
        )
    }

    pub fn user(
        &self,
        person: &Person,
        associations: impl IntoIterator<Item = &'a Association>,
    ) -> Json {
        let level = match person.level() {
            // The schema has no level for an auditor, who may change nothing.
            Level::None | Level::Auditor => "None",
            Level::Operator => "Operator",
            Level::Administrator => "Administrator",
        };
        let accounts = self.directory.accounts.values();
        let coordinated = accounts.filter(|it| it.coordinators.contains(&person.name));
        record!(
            "administrator_level" => vec![level],
            "associations" => self.briefs(associations),
            "coordinators" => Vec::from_iter(coordinated.map(|it| coordinator(&it.name))),
            "default.account" => &*person.default_account,
            "default.wckey" => &*person.default_wckey,
            "flags" => vec!["NONE"],
            "name" => &*person.name,
            "old_name" => "",
            "wckeys" => Vec::from_iter(person.wckeys.iter().map(|key| self.wckey(person, key))),
        )
    }

    pub fn wckey(&self, person: &Person, key: &str) -> Json {
        record!(
            "accounting" => NO_LIST,
            "cluster" => self.cluster,
            "flags" => NO_LIST,
            "id" => 0,
            "name" => key,
            "user" => &*person.name,
        )
    }

    /// The limits on each job and user are inherited, and those on a group are the association's own.
    pub fn association(&self, association: &'a Association) -> Json {
        let directory = self.directory;
        let lineage = || directory.lineage(association);
        let own = LimitValues(association.limits.iter().collect(), self.ids);
        let inherited = LimitValues(lineage().flat_map(|it| &it.limits).collect(), self.ids);
        let person = directory.people.get(&association.user);
        record!(
            "account" => &*association.account,
            "accounting" => NO_LIST,
            "cluster" => self.cluster,
            "comment" => &*association.comment,
            "default.qos" => directory.default_qos(association).unwrap_or_default(),
            "flags" => NO_LIST,
            "id" => association.id,
            "is_default" => person.is_some_and(|it| it.default_account == association.account),
            "lineage" => crate::accounting::association_tree::lineage(directory, association),
            "max.jobs.accruing" => inherited.count(Kind::MaxJobsAccrue),
            "max.jobs.active" => inherited.count(Kind::MaxJobs),
            "max.jobs.per.accruing" => own.count(Kind::GrpJobsAccrue),
            "max.jobs.per.count" => own.count(Kind::GrpJobs),
            "max.jobs.per.submitted" => own.count(Kind::GrpSubmitJobs),
            "max.jobs.per.wall_clock" => inherited.count(Kind::MaxWall),
            "max.jobs.total" => inherited.count(Kind::MaxSubmitJobs),
            "max.per.account.wall_clock" => own.count(Kind::GrpWall),
            "max.tres.group.active" => own.tres(Kind::GrpTresRunMins),
            "max.tres.group.minutes" => own.tres(Kind::GrpTresMins),
            "max.tres.minutes.per.job" => inherited.tres(Kind::MaxTresMins),
            "max.tres.minutes.total" => NO_LIST,
            "max.tres.per.job" => inherited.tres(Kind::MaxTres),
            "max.tres.per.node" => inherited.tres(Kind::MaxTresPerNode),
            "max.tres.total" => own.tres(Kind::GrpTres),
            "min.priority_threshold" => infinite(),
            "parent_account" => &*association.parent,
            "partition" => &*association.partition,
            "priority" => limit(lineage().find_map(|it| it.priority)),
            "qos" => Vec::from_iter(directory.allowed_qos(association)),
            "shares_raw" => association.shares.unwrap_or(PARENT_SHARES),
            "user" => &*association.user,
        )
    }

    pub fn qos(&self, qos: &Qos, qos_ids: &QosIds) -> Json {
        let limits = LimitValues(qos.limits.iter().collect(), self.ids);
        let factor = |millionths: u64| millionths as f64 / 1e6;
        let mode = match qos.preempt_mode() {
            PreemptMode::Cluster | PreemptMode::Off => "DISABLED",
            PreemptMode::Requeue => "REQUEUE",
            PreemptMode::Cancel => "CANCEL",
        };
        record!(
            "description" => &*qos.description,
            "flags" => flags(QOS_FLAGS.map(|(flag, name)| (has_flag(qos, flag), name))),
            "id" => qos_ids.id(&qos.name),
            "limits.factor" => limit(qos.limit_factor_millionths.map(factor)),
            "limits.grace_time" => qos.grace_s,
            "limits.max.accruing.per.account" => limits.count(Kind::MaxJobsAccruePerAccount),
            "limits.max.accruing.per.user" => limits.count(Kind::MaxJobsAccrue),
            "limits.max.active_jobs.accruing" => limits.count(Kind::GrpJobsAccrue),
            "limits.max.active_jobs.count" => limits.count(Kind::GrpJobs),
            "limits.max.jobs.active_jobs.per.account" => limits.count(Kind::MaxJobsPerAccount),
            "limits.max.jobs.active_jobs.per.user" => limits.count(Kind::MaxJobs),
            "limits.max.jobs.count" => limits.count(Kind::GrpSubmitJobs),
            "limits.max.jobs.per.account" => limits.count(Kind::MaxSubmitJobsPerAccount),
            "limits.max.jobs.per.user" => limits.count(Kind::MaxSubmitJobs),
            "limits.max.tres.minutes.per.account" => limits.tres(Kind::MaxTresRunMinsPerAccount),
            "limits.max.tres.minutes.per.job" => limits.tres(Kind::MaxTresMins),
            "limits.max.tres.minutes.per.qos" => limits.tres(Kind::GrpTresRunMins),
            "limits.max.tres.minutes.per.user" => limits.tres(Kind::MaxTresRunMinsPerUser),
            "limits.max.tres.minutes.total" => limits.tres(Kind::GrpTresMins),
            "limits.max.tres.per.account" => limits.tres(Kind::MaxTresPerAccount),
            "limits.max.tres.per.job" => limits.tres(Kind::MaxTres),
            "limits.max.tres.per.node" => limits.tres(Kind::MaxTresPerNode),
            "limits.max.tres.per.user" => limits.tres(Kind::MaxTresPerUser),
            "limits.max.tres.total" => limits.tres(Kind::GrpTres),
            "limits.max.wall_clock.per.job" => limits.count(Kind::MaxWall),
            "limits.max.wall_clock.per.qos" => limits.count(Kind::GrpWall),
            "limits.min.priority_threshold" => infinite(),
            "limits.min.tres.per.job" => limits.tres(Kind::MinTres),
            "name" => &*qos.name,
            "preempt.exempt_time" => limit(qos.preempt_exempt_s),
            "preempt.list" => qos.preempt.clone(),
            "preempt.mode" => vec![mode],
            "priority" => number(qos.priority),
            "usage_factor" => number(qos.usage_factor_millionths.map_or(1.0, factor)),
            "usage_threshold" => infinite(),
        )
    }

    /// `answer` must have the nodes.
    pub fn cluster(&self, answer: &Answer, controllers: &[ControllerStatus]) -> Json {
        let nodes = DisplayedNode::all(answer);
        let all: DisplayedTres =
            nodes.iter().map(|node| DisplayedTres { nodes: 1, ..node.configured() }).sum();
        let count = |name: &str| all.amounts().find(|it| it.0 == name).map_or(0, |it| it.1);
        let (host, port) =
            leader(controllers).and_then(|it| it.address.rsplit_once(':')).unwrap_or_default();
        record!(
            "associations.root" => self.directory.own(ROOT).map(|root| self.brief(root)),
            "controller.host" => host,
            "controller.port" => port.parse::<u16>().unwrap_or(0),
            "flags" => NO_LIST,
            "name" => self.cluster,
            "nodes" => text(CellValue::hosts(nodes.iter().map(|node| &node.config.name))),
            "rpc_version" => RPC_VERSION,
            "select_plugin" => "",
            "tres" => Vec::from_iter(self.ids.names().map(|name| self.ids.amount(name, count(name)))),
        )
    }

    /// The document of `sshare`, for those of `listed` that have a share in `views`.
    pub fn shares(&self, listed: &[&'a Association], views: &[ShareView]) -> Json {
        let views = BTreeMap::from_iter(views.iter().map(|view| (view.association, view)));
        let shown = listed.iter().filter_map(|it| Some(self.share(it, views.get(&it.id)?)));
        record!("shares.shares" => Vec::from_iter(shown), "shares.total_shares" => 0)
    }

    fn share(&self, association: &Association, view: &ShareView) -> Json {
        let fraction = |billionths: u64| billionths as f64 / 1e9;
        let is_user = !association.user.is_empty();
        let is_top = parent_account(association).is_empty();
        let each = |value: &dyn Fn(&str) -> Json| {
            Vec::from_iter(
                self.ids.names().map(|name| record!("name" => name, "value" => value(name))),
            )
        };
        let minutes =
            |amounts: &BTreeMap<String, u64>, name: &str| amounts.get(name).copied().unwrap_or(0);
        let budget = |name: &str| {
            let mut limits = association.limits.iter();
            limit(
                limits
                    .find(|it| it.kind() == Kind::GrpTresMins && it.tres == name)
                    .map(|it| it.value),
            )
        };
        record!(
            "cluster" => self.cluster,
            "effective_usage" => number(if is_top { 1.0 } else { fraction(view.usage_billionths) }),
            "fairshare.factor" => number(fraction(view.factor_billionths())),
            "fairshare.level" => limit(view.level_billionths.map(fraction)),
            "id" => association.id,
            "name" => if is_user { &*association.user } else { &association.account },
            "parent" => &**parent_account(association),
            "partition" => &*association.partition,
            "shares" => number((!is_top).then(|| association.shares.unwrap_or(PARENT_SHARES))),
            "shares_normalized" => number(fraction(view.shares_billionths)),
            "tres.group_minutes" => each(&budget),
            "tres.run_seconds" => each(&|name| number(minutes(&view.running_minutes, name).saturating_mul(60))),
            "tres.usage" => each(&|name| (minutes(&view.used_minutes, name) as f64 * 60.0).into()),
            "type" => vec![if is_user { "USER" } else { "ASSOCIATION" }],
            "usage" => view.raw_usage,
            "usage_normalized" => number((!is_top).then(|| fraction(view.cluster_usage_billionths))),
        )
    }
}

fn coordinator(name: &str) -> Json {
    record!("name" => name, "direct" => true)
}
