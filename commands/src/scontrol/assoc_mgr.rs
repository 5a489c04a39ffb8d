//! `scontrol show assoc_mgr`: each limit of the associations and QOS, with what counts against it now.

use std::collections::BTreeMap;

use muster_client::console::Exit;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::limit_usage::Of;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Association, DirectoryQuery, Limit, LimitUsage, Qos, ShareView};
use muster_slurm::associations::Associations;

use super::ScontrolShell;
use super::words::{KeyAssignment, Keyword, aborted, find};
use crate::accounting::association_tree::{PARENT_SHARES, lineage, tree};
use crate::accounting::qos_ids::QosIds;
use crate::host::users;
use crate::json::TresIds;

/// The lists of `users=`, `accounts=`, `qos=` and `flags=`. An empty one lets all pass.
type Filters = [Vec<String>; 4];
const KEYS: &[Keyword<usize>] =
    &[("users", 1, 0), ("accounts", 1, 1), ("qos", 1, 2), ("flags", 1, 3)];

pub fn show(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let mut filters = Filters::default();
    for word in words {
        let pair = KeyAssignment::of(word).and_then(|it| Some((find(KEYS, it.key)?.1, it.value)));
        let (index, list) = pair.ok_or_else(|| aborted(format_args!("Invalid input: {word}")))?;
        filters[index].extend(list.split(',').map(String::from));
    }
    let passes = |list: &[String], name: &str| {
        list.is_empty() || list.iter().any(|it| it.eq_ignore_ascii_case(name))
    };
    let [people, accounts, qos, flags] = &filters;
    let wants = |flag: &str| {
        flags.is_empty() || flags.iter().any(|it| it.to_ascii_lowercase().starts_with(flag))
    };
    let query = DirectoryQuery { shares: true, limit_usage: true, deleted: false };
    let answer = shell.load("slurm_load_assoc_mgr_info", Subject::Directory(query))?;
    let ids =
        TresIds::of(&shell.load("slurm_load_assoc_mgr_info", Subject::Cluster(<_>::default()))?);
    let directory = Associations::from(answer.directory.unwrap_or_default());
    let shares = BTreeMap::from_iter(answer.shares.iter().map(|it| (it.association, it)));
    let by_association =
        BTreeMap::from_iter(answer.limit_usage.iter().filter_map(|it| match it.of {
            Some(Of::Association(id)) => Some((id, it)),
            _ => None,
        }));

    let mut text = "Current Association Manager state\n".to_owned();
    if wants("u") {
        text += "\nUser Records\n\n";
        for person in directory.people.values().filter(|it| passes(people, &it.name)) {
            text += &format!(
                "UserName={} DefAccount={} DefWckey={} AdminLevel={:?}\n",
                users::with_id(&person.name),
                person.default_account,
                person.default_wckey,
                person.level()
            );
        }
    }
    if wants("a") {
        text += "\nAssociation Records\n\n";
        let is_shown = |it: &&Association| {
            passes(accounts, &it.account) && (it.user.is_empty() || passes(people, &it.user))
        };
        for it in tree(&directory).into_iter().filter(is_shown) {
            let Some((usage, share)) = by_association.get(&it.id).zip(shares.get(&it.id)) else {
                continue;
            };
            let inherited = directory.lineage(it).flat_map(|above| {
                above.limits.iter().filter(move |limit| {
                    above.id == it.id || !limit.kind().as_str_name().starts_with("GRP")
                })
            });
            let limits = UsedLimits { limits: inherited.collect(), usage, ids: &ids };
            text += &association(&directory, &answer.cluster_name, it, share, &limits);
        }
    }
    if wants("q") {
        text += "\nQOS Records\n\n";
        for (id, it) in numbered(&directory).into_iter().filter(|(_, it)| passes(qos, &it.name)) {
            text += &quality_of_service(it, id, &answer.limit_usage, &ids);
        }
    }
    shell.print(answer.now_ms, |page| text.lines().try_for_each(|line| page.line(line)))
}

fn numbered(directory: &Associations) -> BTreeMap<u32, &Qos> {
    let ids = QosIds::of(directory);
    directory.qos.values().map(|qos| (ids.id(&qos.name), qos)).collect()
}

/// Writes limits as `LIMIT(USED)`, with `N` for no limit.
struct UsedLimits<'a> {
    /// Of two limits of one kind on one resource, the first counts.
    limits: Vec<&'a Limit>,
    usage: &'a LimitUsage,
    ids: &'a TresIds,
}

impl UsedLimits<'_> {
    fn value(&self, kind: Kind, tres: &str) -> Option<u64> {
        self.limits.iter().find(|it| it.kind() == kind && it.tres == tres).map(|it| it.value)
    }

    fn used(&self, kind: Kind, tres: &str, used: impl std::fmt::Display) -> String {
        format!("{}({used})", self.value(kind, tres).map_or("N".into(), |it| it.to_string()))
    }

    fn each_used(&self, kind: Kind, amounts: &BTreeMap<String, u64>) -> String {
        let typed = self.limits.iter().filter(|it| it.kind() == kind && self.ids.id(&it.tres) == 0);
        let names = self.ids.names().chain(typed.map(|it| &*it.tres));
        let entry =
            |name| format!("{name}={}", self.used(kind, name, amounts.get(name).unwrap_or(&0)));
        Vec::from_iter(names.map(entry)).join(",")
    }

    fn count(&self, kind: Kind) -> String {
        self.value(kind, "").map(|value| value.to_string()).unwrap_or_default()
    }

    /// A limit that has the same `kind` on each job's resources.
    fn each(&self, kind: Kind) -> String {
        let limits = self.ids.limits(&self.limits, kind);
        Vec::from_iter(limits.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
    }

    /// The running, accruing and submitted jobs under the limits of these three kinds.
    fn jobs(&self, kinds: [Kind; 3]) -> [String; 3] {
        let LimitUsage { running_jobs, accruing_jobs, submitted_jobs, .. } = self.usage;
        let counts = [running_jobs, accruing_jobs, submitted_jobs];
        std::array::from_fn(|index| self.used(kinds[index], "", counts[index]))
    }

    /// The limits on the whole group. `gap` stands between the second and the third.
    fn group(&self, gap: &str) -> String {
        let usage = self.usage;
        let [jobs, accruing, submitted] =
            self.jobs([Kind::GrpJobs, Kind::GrpJobsAccrue, Kind::GrpSubmitJobs]);
        let wall = self.used(Kind::GrpWall, "", format_args!("{:.2}", usage.wall_s as f64 / 60.0));
        format!(
            "    GrpJobs={jobs} GrpJobsAccrue={accruing}{gap}GrpSubmitJobs={submitted} GrpWall={wall}\n    \
             GrpTRES={}\n    GrpTRESMins={}\n    GrpTRESRunMins={}\n",
            self.each_used(Kind::GrpTres, &usage.running),
            self.each_used(Kind::GrpTresMins, &usage.used_minutes),
            self.each_used(Kind::GrpTresRunMins, &usage.running_minutes),
        )
    }

    fn per_job(&self) -> String {
        let [job, node, minutes] =
            [Kind::MaxTres, Kind::MaxTresPerNode, Kind::MaxTresMins].map(|it| self.each(it));
        format!(
            "MaxWallPJ={}\n    MaxTRESPJ={job}\n    MaxTRESPN={node}\n    MaxTRESMinsPJ={minutes}\n    MinPrioThresh=\n",
            self.count(Kind::MaxWall)
        )
    }
}

fn association(
    directory: &Associations,
    cluster: &str,
    it: &Association,
    share: &ShareView,
    limits: &UsedLimits,
) -> String {
    let fraction = |billionths: u64| billionths as f64 / 1e9;
    let user = if it.user.is_empty() { String::new() } else { users::with_id(&it.user) };
    let parent =
        directory.own(&it.parent).map(|parent| format!("{}({})", parent.account, parent.id));
    let is_default =
        directory.people.get(&it.user).is_some_and(|person| person.default_account == it.account);
    let siblings =
        directory.lineage(it).nth(1).into_iter().flat_map(|above| directory.children(above.id));
    let level: u64 = siblings.filter_map(|it| it.shares).map(u64::from).sum();
    let max = |kind, used: &u64| {
        limits.value(kind, "").map(|most| format!("{most}({used})")).unwrap_or_default()
    };
    let LimitUsage { running_jobs, accruing_jobs, submitted_jobs, .. } = limits.usage;
    [
        format!(
            "ClusterName={cluster} Account={} UserName={user} Partition={} Priority={} ID={}\n",
            it.account, it.partition, it.priority(), it.id
        ),
        format!(
            "    SharesRaw/Norm/Level/Factor={}/{:.2}/{}/{:.2}\n    UsageRaw/Norm/Efctv={}.00/{:.2}/{:.2}\n",
            it.shares.unwrap_or(PARENT_SHARES),
            fraction(share.shares_billionths),
            level.max(1),
            fraction(share.factor_billionths()),
            share.raw_usage,
            fraction(share.cluster_usage_billionths),
            fraction(share.usage_billionths),
        ),
        format!(
            "    ParentAccount={} Lineage={} DefAssoc={}\n",
            parent.unwrap_or_default(),
            lineage(directory, it),
            if is_default { "Yes" } else { "No" }
        ),
        limits.group("\n    "),
        format!(
            "    MaxJobs={} MaxJobsAccrue={} MaxSubmitJobs={} ",
            max(Kind::MaxJobs, running_jobs),
            max(Kind::MaxJobsAccrue, accruing_jobs),
            max(Kind::MaxSubmitJobs, submitted_jobs)
        ),
        limits.per_job(),
        format!("    Comment={}\n", if it.comment.is_empty() { "(null)" } else { &it.comment }),
    ]
    .concat()
}

fn quality_of_service(qos: &Qos, id: u32, all: &[LimitUsage], ids: &TresIds) -> String {
    let own = all.iter().filter(|it| matches!(&it.of, Some(Of::Qos(name)) if *name == qos.name));
    let with = |usage| UsedLimits { limits: qos.limits.iter().collect(), usage, ids };
    let (mut whole, mut accounts, mut users) = (String::new(), String::new(), String::new());
    for usage in own {
        let limits = with(usage);
        let part = |name: String, suffix: &str, jobs: [Kind; 3], [tres, minutes]: [Kind; 2]| {
            let [running, accruing, submitted] = limits.jobs(jobs);
            format!(
                "      {name}\n        MaxJobs{suffix}={running} MaxJobsAccrue{suffix}={accruing} \
                 MaxSubmitJobs{suffix}={submitted}\n        MaxTRES{suffix}={}\n        MaxTRESRunMins{suffix}={}\n",
                limits.each_used(tres, &usage.running),
                limits.each_used(minutes, &usage.running_minutes)
            )
        };
        if let Some(uid) = usage.uid {
            let name = format!("{}({uid})", users::user_name(uid).unwrap_or_default());
            let jobs = [Kind::MaxJobs, Kind::MaxJobsAccrue, Kind::MaxSubmitJobs];
            users += &part(name, "PU", jobs, [Kind::MaxTresPerUser, Kind::MaxTresRunMinsPerUser]);
        } else if !usage.account.is_empty() {
            let jobs = [
                Kind::MaxJobsPerAccount,
                Kind::MaxJobsAccruePerAccount,
                Kind::MaxSubmitJobsPerAccount,
            ];
            let tres = [Kind::MaxTresPerAccount, Kind::MaxTresRunMinsPerAccount];
            accounts += &part(usage.account.clone(), "PA", jobs, tres);
        } else {
            whole = format!(
                "    UsageRaw={}.000000\n{}    {}    MinTRESPJ={}\n",
                usage.raw_usage,
                limits.group(" "),
                limits.per_job(),
                limits.each(Kind::MinTres)
            );
        }
    }
    let or_none = |parts: String, none: &str| {
        if parts.is_empty() { format!("        {none}\n") } else { parts }
    };
    let mode = qos
        .preempt_mode()
        .as_str_name()
        .trim_start_matches("PREEMPT_MODE_")
        .replace("CLUSTER", "OFF");
    format!(
        "QOS={}({id})\n{whole}    PreemptMode={mode}\n    Priority={}\n    Account Limits\n{}    User Limits\n{}",
        qos.name,
        qos.priority,
        or_none(accounts, "No Accounts"),
        or_none(users, "No Users")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::directory::DirectoryRecords;
    use crate::views::builders::with_qos;

    #[test]
    fn a_qos_has_the_id_that_json_gives_it() {
        let directory = &with_qos(&["high", "scavenger"]);
        let ids = &TresIds::default();
        let records = DirectoryRecords { directory, cluster: "lab", ids };
        let mut headings = Vec::new();
        for (id, qos) in numbered(directory) {
            assert_eq!(records.qos(qos, &QosIds::of(directory))["id"], id);
            let record = quality_of_service(qos, id, &[], ids);
            headings.extend(record.lines().next().map(String::from));
        }
        assert_eq!(headings, ["QOS=normal(1)", "QOS=high(2)", "QOS=scavenger(3)"]);
    }
}
