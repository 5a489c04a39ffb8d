//! Calls from hosts that are only compute nodes. Such a node may name any user, and may lie about the
//! user's name and group.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use muster_proto::v1::{Answer, Caller, Query, reply};
use prost::Message;

use super::{COMMANDS, QUERIES};
use crate::check::checker::CommandPurpose;
use crate::check::log::NodeQuery;
use crate::sim::server::Controller;
use crate::sim::site::{USERS, user};
use crate::sim::{NODES, Sim, pick};

/// One such call is made for this many calls from consoles.
pub const ONE_IN: u32 = 6;

impl Sim {
    pub(super) async fn call_from_a_compute_node(self: Arc<Self>) {
        let mut draw = self.draw();
        let node = self.some_host();
        let query = draw.one_in(3).then(|| draw.generate(QUERIES).1);
        let action = draw.generate(COMMANDS).1;
        let uid = draw.uid;
        let mut claimed = user(uid);
        let other = user(pick(&mut draw.rng, &USERS));
        match draw.rng.u32(..8) {
            0 | 1 => claimed.name = other.name,
            2 => claimed.gid = other.gid,
            _ => {}
        }
        // A node that is not limited is believed, and the other checkers know users by their uids.
        if self.checker().audit.config.login_nodes.is_none() || node == 0 {
            claimed = user(uid);
        }
        let caller = Caller { user: Some(claimed), host: NODES[node].into(), console: false };

        let is_refused = if let Some(subject) = query {
            let question = NodeQuery::new(&self.checker().audit, NODES[node], uid);
            let query = Query { subject: Some(subject.clone()), at: None };
            let send = move |leader: Arc<Controller>| async move {
                let mut pages = leader.read(caller, query).await?;
                let mut answer = Answer::default();
                while let Some(page) = pages.next().await {
                    muster_proto::pages::merge(&mut answer, page?);
                }
                Ok(answer)
            };
            let Some(answer) = self.ask(node, send).await else { return };
            self.judge(question.judge(&self.checker().audit, &subject, &answer));
            answer.refused.is_some()
        } else {
            let asked = CommandPurpose::of(Some(&action));
            let command = self.command(action);
            let encoded = Bytes::from(command.encode_to_vec());
            let send = move |leader: Arc<Controller>| async move {
                leader.execute_relayed(caller, encoded).await
            };
            let Some(reply) = self.ask(node, send).await else { return };
            self.judge(self.checker().told(uid, &command.request_id, asked, &reply));
            matches!(reply.result, Some(reply::Result::Refused(_)))
        };
        self.count(
            if is_refused { "seen: nodes' calls refused" } else { "seen: nodes' calls taken" },
            1,
        );
    }
}
