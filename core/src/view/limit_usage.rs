//! What counts against the limits of each association and QOS at present.

use std::collections::BTreeMap;

use muster_proto::v1::LimitUsage;
use muster_proto::v1::limit_usage::Of;
use muster_slurm::tres::{MILLION, MINUTE_MS, Tres};
use muster_slurm::units::Time;

use super::associations::{by_name, narrow};
use crate::facts::Payer;
use crate::index::{LimitScope, ScopeTres};
use crate::policy::accrual;
use crate::policy::privacy::PrivacyFilter;

impl PrivacyFilter<'_> {
    /// A QOS's total is for everybody to see. Its parts, and the associations, follow `PrivateData=usage`.
    pub fn limit_usage(&self, now: Time) -> Vec<LimitUsage> {
        let state = self.state;
        let directory = state.directory();
        let accruing = accrual::places(state);
        let charged = self.minutes(now);
        let visible = directory.associations().filter(|it| self.sees_usage(&it.account, &it.user));
        let mut scopes = BTreeMap::from_iter(visible.map(|it| {
            (LimitScope::Association(it.id), charged.get(&it.id).map(|[used, _]| used.clone()))
        }));
        for name in directory.qos.keys() {
            let used = state.meters().used(&Payer::Qos(name.clone()), now);
            scopes.insert(LimitScope::Qos(name.as_str().into()), Some(used));
        }
        let parts = state.tres_in_use().scopes().filter(|scope| match scope {
            LimitScope::QosUser(_, uid) => uid.0 == self.user.uid || self.sees_usage("", ""),
            LimitScope::QosAccount(_, account) => self.sees_usage(account, ""),
            LimitScope::Association(_) | LimitScope::Qos(_) => false,
        });
        scopes.extend(parts.map(|scope| (scope.clone(), None)));
        let nothing = ScopeTres::default();
        let view = |(scope, used): (LimitScope, Option<Tres>)| {
            let held = state.tres_in_use().get(&scope).unwrap_or(&nothing);
            let used = used.unwrap_or_default();
            let seconds = |name: &str| narrow(used.get(name) / (MILLION * 1000));
            let mut running = by_name(&held.running, 1);
            running.insert("node".into(), held.nodes.len() as u64);
            let mut view = LimitUsage {
                running_jobs: narrow(held.running.get("")),
                submitted_jobs: held.submitted,
                accruing_jobs: accruing.get(&scope).copied().unwrap_or(0),
                running,
                running_minutes: by_name(&held.committed(now), MILLION * MINUTE_MS),
                used_minutes: by_name(&used, MILLION * MINUTE_MS),
                wall_s: seconds(""),
                raw_usage: seconds("billing"),
                ..LimitUsage::default()
            };
            (view.of, view.uid, view.account) = match scope {
                LimitScope::Association(id) => (Some(Of::Association(id)), None, String::new()),
                LimitScope::Qos(name) => (Some(Of::Qos(name.to_string())), None, String::new()),
                LimitScope::QosUser(name, uid) => {
                    (Some(Of::Qos(name.to_string())), Some(uid.0), String::new())
                }
                LimitScope::QosAccount(name, account) => {
                    (Some(Of::Qos(name.to_string())), None, account.to_string())
                }
            };
            view
        };
        scopes.into_iter().map(view).collect()
    }
}
