//! Lists the cluster's hosts, and the tokens with which hosts can join.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use muster_core::decide::invitation_id;
use muster_core::policy::trust::limited_node;
use muster_proto::v1::{Answer, HostRole, HostView, HostsQuery, InvitationView, User};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Time;

use super::pages::AnswerPages;
use crate::controller::Controller;
use crate::controller::contacts::HostContacts;
use crate::error::RequestError;
use crate::limiter::per_user::CallSlot;
use crate::lock::lock;
use crate::platform::Platform;
use crate::query::context::QueryContext;

impl<P: Platform> Controller<P> {
    pub(super) async fn hosts(
        &self,
        user: User,
        query: HostsQuery,
        slot: &CallSlot,
    ) -> Result<AnswerPages, RequestError> {
        let context = self.present(user);
        let controllers =
            BTreeSet::from_iter(self.log.status().members.into_iter().map(|it| it.name));
        let contacts = lock(&self.contacts).clone();
        let list = move || {
            muster_proto::pages::split(match query.tokens {
                true => Answer { invitations: invitations(&context), ..context.heading() },
                false => {
                    Answer { hosts: hosts(&context, &controllers, &contacts), ..context.heading() }
                }
            })
        };
        Ok(stream::iter(slot.run_blocking::<P, _>(list).await?).map(Ok).boxed())
    }
}

/// Every controller and configured node, and every other host that has joined or been heard.
fn hosts(
    context: &QueryContext,
    controllers: &BTreeSet<String>,
    contacts: &HostContacts,
) -> Vec<HostView> {
    let state = &context.state;
    let registry = state.hosts();
    let presence = context.soft_state().presence;
    let mut names = BTreeSet::from_iter(controllers.iter().chain(contacts.keys()).map(|it| &**it));
    names.extend(registry.admissions().map(|joined| &*joined.host));
    names.extend(state.config().nodes.iter().map(|node| state.host_of_node(&node.name)));
    let view = |name: &str| {
        let node = state.node_of_host(name);
        let joined = registry.joined(name);
        let contact = contacts.get(name);
        let record = state.node(node).filter(|record| record.incarnation.is_some());
        let role = match (joined, contact) {
            _ if controllers.contains(name) => Some(HostRole::Controller),
            (Some(joined), _) => Some(joined.role()),
            (None, Some(contact)) if contact.is_console => Some(HostRole::Console),
            (None, _) => (contact.is_some() || record.is_some()).then_some(HostRole::Node),
        };
        let of_session = || Some(presence.get(node)?.vitals?.certificate_expires_ms);
        HostView {
            name: name.to_owned(),
            role: role.map(Into::into),
            node: state.layout().find_node(node).map(|_| node.to_owned()).unwrap_or_default(),
            is_limited: role.is_none_or(|role| role == HostRole::Node)
                && limited_node(state, name).is_some(),
            is_revoked: !controllers.contains(name)
                && !registry.admits(name, Time(joined.map_or(0, |it| it.admitted_ms))),
            software: contact
                .and_then(|it| it.software.clone())
                .or(record.and_then(|it| it.software.clone())),
            certificate_expires_ms: contact
                .and_then(|it| it.certificate_expires_ms)
                .or_else(of_session),
            silent_ms: contact.map(|it| it.heard.elapsed().as_millis() as u64),
        }
    };
    names.into_iter().map(view).collect()
}

fn invitations(context: &QueryContext) -> Vec<InvitationView> {
    let open = context.state.hosts().invitations(context.now);
    let views = open.filter(|(_, it)| !it.hosts.is_empty()).map(|(proof, invitation)| {
        let mut names = Vec::from_iter(invitation.hosts.iter().cloned());
        hostlist::sort(&mut names);
        InvitationView {
            id: invitation_id(proof),
            role: invitation.role.into(),
            hosts: hostlist::fold(names),
            expires_ms: invitation.expires.0,
            reuse: invitation.reuse.clone(),
        }
    });
    views.collect()
}
