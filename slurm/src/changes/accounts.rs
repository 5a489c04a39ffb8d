//! The fields of accounts, users, associations and QOS, as `sacctmgr` takes them.

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Limit, Person, Qos};

use super::{RecordFields, joined, optional};
use crate::associations::keywords::{FLAGS, LEVELS, PREEMPT_MODES, name_of, show_limit};
use crate::syntax::duration;
use crate::tres::decimal_of_millionths;

pub fn of_account(account: &Account) -> RecordFields {
    let Account { name: _, description, organization, coordinators } = account;
    vec![
        ("Description", description.clone()),
        ("Organization", organization.clone()),
        ("Coordinators", joined(coordinators)),
    ]
}

pub fn of_user(user: &Person) -> RecordFields {
    let Person { name: _, default_account, level: _, wckeys, default_wckey } = user;
    vec![
        ("AdminLevel", name_of(&LEVELS, user.level()).into()),
        ("DefaultAccount", default_account.clone()),
        ("WCKeys", joined(wckeys)),
        ("DefaultWCKey", default_wckey.clone()),
    ]
}

pub fn of_association(association: &Association) -> RecordFields {
    let Association {
        id: _,
        account: _,
        user: _,
        partition: _,
        parent,
        shares,
        limits,
        qos,
        default_qos,
        priority,
        comment,
    } = association;
    let own = vec![
        ("Parent", parent.clone()),
        ("Fairshare", shares.map_or("parent".into(), |shares| shares.to_string())),
        ("Priority", optional(*priority)),
        ("QOS", joined(qos)),
        ("DefaultQOS", default_qos.clone()),
        ("Comment", comment.clone()),
    ];
    [own, of_limits(limits, false)].concat()
}

pub fn of_qos(qos: &Qos) -> RecordFields {
    let Qos {
        name: _,
        description,
        priority,
        flags,
        limits,
        preempt,
        preempt_mode: _,
        grace_s,
        usage_factor_millionths,
        preempt_exempt_s,
        limit_factor_millionths,
    } = qos;
    let flags = FLAGS.iter().filter(|(_, flag)| flags.contains(&(*flag).into()));
    let seconds = |seconds: u32| duration::padded(seconds.into());
    let own = vec![
        ("Description", description.clone()),
        ("Priority", priority.to_string()),
        ("Flags", joined(flags.map(|(name, _)| name))),
        ("Preempt", joined(preempt)),
        ("PreemptMode", name_of(&PREEMPT_MODES, qos.preempt_mode()).into()),
        ("PreemptExemptTime", optional(preempt_exempt_s.map(seconds))),
        ("GraceTime", grace_s.to_string()),
        ("UsageFactor", factor(usage_factor_millionths.unwrap_or(1_000_000))),
        ("LimitFactor", optional(limit_factor_millionths.map(factor))),
    ];
    [own, of_limits(limits, true)].concat()
}

fn factor(millionths: u64) -> String {
    decimal_of_millionths(millionths.into())
}

fn of_limits(limits: &[Limit], is_qos: bool) -> RecordFields {
    let kinds = std::collections::BTreeSet::from_iter(limits.iter().map(Limit::kind));
    kinds.into_iter().map(|kind| (limit_name(kind, is_qos), show_limit(kind, limits))).collect()
}

pub fn limit_name(kind: Kind, is_qos: bool) -> &'static str {
    match kind {
        Kind::Unspecified => "Limit",
        Kind::GrpJobs => "GrpJobs",
        Kind::GrpJobsAccrue => "GrpJobsAccrue",
        Kind::GrpSubmitJobs => "GrpSubmitJobs",
        Kind::GrpWall => "GrpWall",
        Kind::GrpTres => "GrpTRES",
        Kind::GrpTresMins => "GrpTRESMins",
        Kind::GrpTresRunMins => "GrpTRESRunMins",
        Kind::MaxJobs if is_qos => "MaxJobsPerUser",
        Kind::MaxJobs => "MaxJobs",
        Kind::MaxJobsAccrue if is_qos => "MaxJobsAccruePerUser",
        Kind::MaxJobsAccrue => "MaxJobsAccrue",
        Kind::MaxSubmitJobs if is_qos => "MaxSubmitJobsPerUser",
        Kind::MaxSubmitJobs => "MaxSubmitJobs",
        Kind::MaxWall => "MaxWall",
        Kind::MaxTres => "MaxTRES",
        Kind::MaxTresMins => "MaxTRESMins",
        Kind::MaxTresPerNode => "MaxTRESPerNode",
        Kind::MaxTresPerUser => "MaxTRESPerUser",
        Kind::MaxJobsPerAccount => "MaxJobsPerAccount",
        Kind::MaxJobsAccruePerAccount => "MaxJobsAccruePerAccount",
        Kind::MaxSubmitJobsPerAccount => "MaxSubmitJobsPerAccount",
        Kind::MaxTresPerAccount => "MaxTRESPerAccount",
        Kind::MaxTresRunMinsPerUser => "MaxTRESRunMinsPerUser",
        Kind::MaxTresRunMinsPerAccount => "MaxTRESRunMinsPerAccount",
        Kind::MinTres => "MinTRES",
    }
}
