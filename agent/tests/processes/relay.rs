//! Calls on the local socket, as leaders come and go.

use std::fs;
use std::os::unix::fs::MetadataExt;

use muster_proto::v1::client_client::ClientClient;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::*;
use tonic::Code;
use tonic::transport::Channel;

use crate::controller::MockRole;
use crate::rig::{AgentRig, id, socket, wait_until};

crate::tests! {
    Nothing: a_command_is_relayed_under_the_callers_ids,
    Nothing: a_command_follows_the_lead,
    Nothing: a_command_leaves_a_frozen_leader,
    Nothing: an_idle_session_leaves_a_frozen_or_deposed_leader,
    Nothing: without_a_leader_calls_are_unavailable,
    Nothing: a_read_is_whole_or_fails,
}

/// The term of the leader that answers a command.
async fn execute(mut client: ClientClient<Channel>) -> Result<u64, Code> {
    let reply = client.execute(Command { request_id: "same".into(), action: None }).await;
    match reply.map_err(|status| status.code())?.into_inner().result {
        Some(reply::Result::Submitted(submitted)) => Ok(submitted.job),
        other => panic!("{other:?}"),
    }
}

fn a_command_is_relayed_under_the_callers_ids() {
    let rig = AgentRig::new();
    assert_eq!(fs::metadata(socket(rig.folder.path(), "n1")).unwrap().mode() & 0o777, 0o666);
    assert_eq!(rig.runtime.block_on(execute(rig.client("n1"))), Ok(1));
    let user = rig.controllers[0].commands.lock().unwrap()[0].user.clone().unwrap();
    assert_eq!((user.uid, user.gid), (rig.user.uid, rig.user.gid));
}

fn a_command_follows_the_lead() {
    let rig = AgentRig::new();
    rig.controllers[0].set(MockRole::Following);
    rig.controllers[1].set(MockRole::Leading { term: 2 });
    assert_eq!(rig.runtime.block_on(execute(rig.client("n1"))), Ok(2));
}

fn a_command_leaves_a_frozen_leader() {
    let rig = AgentRig::new();
    let [old, new] = &rig.controllers;
    let client = rig.client("n1");
    old.set(MockRole::Frozen);
    let call = rig.runtime.spawn(execute(client));
    wait_until("the command", || !old.commands.lock().unwrap().is_empty());
    new.set(MockRole::Leading { term: 2 });
    assert_eq!(rig.runtime.block_on(call).unwrap(), Ok(2));
    assert_eq!(*old.commands.lock().unwrap(), *new.commands.lock().unwrap());
}

fn an_idle_session_leaves_a_frozen_or_deposed_leader() {
    for old in [MockRole::Frozen, MockRole::Leading { term: 1 }] {
        let mut rig = AgentRig::new();
        rig.launch(rig.job(1, "echo >ready; sleep 600"));
        rig.await_file("ready");
        rig.controllers[0].set(old);
        rig.controllers[1].set(MockRole::Leading { term: 2 });
        assert_eq!(rig.next_session().running, [id(1)]);
    }
}

fn without_a_leader_calls_are_unavailable() {
    let rig = AgentRig::new();
    rig.controllers[0].set(MockRole::Frozen);
    assert_eq!(rig.runtime.block_on(execute(rig.client("n1"))), Err(Code::Unavailable));

    let reply = rig.runtime.block_on(rig.client("n1").controllers(ControllersRequest {})).unwrap();
    let roles = reply.get_ref().controllers.iter().map(|it| (it.name.as_str(), it.role()));
    assert_eq!(Vec::from_iter(roles), [("ctl1", Role::Unreachable), ("ctl2", Role::Follower)]);
}

fn a_read_is_whole_or_fails() {
    let rig = AgentRig::new();
    let mut client = rig.client("n1");
    rig.runtime.block_on(async {
        let mut whole = client.read(Query::default()).await.unwrap().into_inner();
        let endless =
            Query { subject: Some(query::Subject::Cluster(ClusterQuery::default())), at: None };
        let mut broken = client.read(endless).await.unwrap().into_inner();
        for part in [1, 2] {
            assert_eq!(whole.message().await.unwrap().unwrap().now_ms, part);
            assert_eq!(broken.message().await.unwrap().unwrap().now_ms, part);
        }
        assert_eq!(whole.message().await.unwrap(), None);
        rig.controllers[1].set(MockRole::Leading { term: 2 });
        assert_eq!(broken.message().await.unwrap_err().code(), Code::Unavailable);
    });
}
