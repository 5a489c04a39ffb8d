//! Takes a call to the node that it names, under the caller's uid.

use std::collections::HashMap;
use std::fmt::Display;
use std::future::ready;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::stream;
use futures_util::stream::{StreamExt, TryStreamExt};
use muster_proto::tls::Credentials;
use muster_proto::v1::steps_client::StepsClient;
use muster_proto::v1::{
    ClusterQuery, Delivered, FilePart, Frame, LiveUsage, Query, RelayedQuery, Target, User, query,
};
use tokio::net::lookup_host;
use tokio::sync::OnceCell;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use super::{AttachCall, Frames, LocalSupervisors};
use crate::link;
use crate::link::{CallPace, ControllerLink, is_broken};

struct NodeRoute {
    address: String,
    client: StepsClient<Channel>,
    /// What `address` resolves to, once `own_address` has needed it.
    resolved: Arc<OnceCell<Vec<SocketAddr>>>,
    /// Whether the leader is being asked for the node's current address.
    is_refreshing: bool,
}

#[derive(Clone)]
pub struct StepRouter {
    credentials: Arc<Credentials>,
    link: Arc<ControllerLink>,
    local: Option<LocalSupervisors>,
    /// A route is kept after a failure, so that steps can be reached while no controller is
    /// available.
    routes: Arc<Mutex<HashMap<String, NodeRoute>>>,
}

impl StepRouter {
    pub fn new(
        credentials: Credentials,
        link: Arc<ControllerLink>,
        local: Option<LocalSupervisors>,
    ) -> Self {
        Self { credentials: credentials.into(), link, local, routes: Arc::default() }
    }

    /// Returns `None` on a login host.
    pub fn local(&self) -> Option<&LocalSupervisors> {
        self.local.as_ref()
    }

    pub async fn attach(&self, user: User, frames: Streaming<Frame>) -> Result<Frames, Status> {
        let mut call = AttachCall::begin(frames).await?;
        let target = call.target()?;
        target.uid = user.uid;
        let node = target.node.clone();
        if let Some(local) = self.local().filter(|local| local.node == node) {
            return local.attach(call).await;
        }
        let rest = call.rest.scan((), |(), frame| ready(frame.ok()));
        let frames = stream::iter([call.first]).chain(rest);
        let answers =
            self.call(user, &node, |mut agent| async move { agent.attach(frames).await }).await?;
        Ok(answers.map_err(move |status| pass_on(&node, status)).boxed())
    }

    pub async fn measure(&self, user: User, target: Target) -> Result<LiveUsage, Status> {
        let node = target.node.clone();
        let target = Target { uid: user.uid, ..target };
        match self.local().filter(|local| local.node == node) {
            Some(local) => local.measure(target).await,
            None => {
                self.call(user, &node, |mut agent| async move { agent.measure(target).await }).await
            }
        }
    }

    pub async fn deliver(&self, user: User, mut part: FilePart) -> Result<Delivered, Status> {
        let target = part.target.get_or_insert_default();
        target.uid = user.uid;
        let node = target.node.clone();
        match self.local().filter(|local| local.node == node) {
            Some(local) => local.deliver(part).await,
            None => {
                self.call(user, &node, |mut agent| async move { agent.deliver(part).await }).await
            }
        }
    }

    /// Returns the source address of this host's packets to one of `nodes`. A remote node is
    /// preferred, because a host's own name often resolves to the loopback.
    pub async fn own_address(&self, user: User, nodes: &[String]) -> Result<IpAddr, Status> {
        let is_remote = |node: &&String| self.local().is_none_or(|local| local.node != **node);
        let node = nodes.iter().find(is_remote).or(nodes.first()).map_or("", String::as_str);
        if !self.routes().contains_key(node) {
            self.look_up(&user, node).await?;
        }
        let (address, resolved) = {
            let route = &self.routes()[node];
            (route.address.clone(), route.resolved.clone())
        };
        let unknown = |cause: &dyn Display| {
            Status::not_found(format!("there is no route to {node} at {address}: {cause}"))
        };
        let resolve = || async { lookup_host(&address).await.map(Vec::from_iter) };
        let targets = resolved.get_or_try_init(resolve).await.map_err(|error| unknown(&error))?;
        targets.iter().find_map(source_for).ok_or_else(|| unknown(&"the network is unreachable"))
    }

    async fn call<T, F>(
        &self,
        user: User,
        node: &str,
        send: impl FnOnce(StepsClient<Channel>) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let known = self.routes().get(node).map(|route| route.client.clone());
        let client = match known {
            Some(client) => client,
            None => self.look_up(&user, node).await?,
        };
        let answer = send(client).await.map(Response::into_inner);
        if answer.as_ref().is_err_and(is_broken) && !self.set_refreshing(node, true) {
            let router = self.clone();
            let node = node.to_owned();
            tokio::spawn(async move {
                let _ = router.look_up(&user, &node).await;
                router.set_refreshing(&node, false)
            });
        }
        answer.map_err(|status| pass_on(node, status))
    }

    /// Returns the flag's previous value.
    fn set_refreshing(&self, node: &str, is_refreshing: bool) -> bool {
        let replace =
            |route: &mut NodeRoute| std::mem::replace(&mut route.is_refreshing, is_refreshing);
        self.routes().get_mut(node).is_some_and(replace)
    }

    async fn look_up(&self, user: &User, node: &str) -> Result<StepsClient<Channel>, Status> {
        let (host, address) = self.address_of(user, node).await?;
        let mut routes = self.routes();
        if let Some(route) = routes.get(node).filter(|route| route.address == address) {
            return Ok(route.client.clone());
        }
        let channel = self.credentials.dial_agent(&host, &address);
        let failed =
            |error| Status::unavailable(format!("cannot reach {node} at {address}: {error}"));
        let client = StepsClient::new(channel.map_err(failed)?);
        let route = NodeRoute {
            address,
            client: client.clone(),
            resolved: Arc::default(),
            is_refreshing: false,
        };
        routes.insert(node.into(), route);
        Ok(client)
    }

    /// Asks the leader for the host name in the node's certificate, and for the node's address.
    async fn address_of(&self, user: &User, node: &str) -> Result<(String, String), Status> {
        if node.is_empty() {
            return Err(Status::invalid_argument("no node is named"));
        }
        let subject = Some(query::Subject::Cluster(ClusterQuery { node: node.into() }));
        let query =
            &RelayedQuery { user: Some(user.clone()), query: Some(Query { subject, at: None }) };
        let read = |mut leader: link::ControllerStub| async move {
            leader.read(query.clone()).await?.into_inner().try_collect::<Vec<_>>().await
        };
        let (_, parts) = self.link.call(CallPace::Prompt, read).await?;
        let is_refused = parts.iter().any(|part| part.refused.is_some());
        match parts.into_iter().flat_map(|part| part.nodes).find(|view| view.name == node) {
            Some(view) if !view.address.is_empty() => {
                Ok((if view.host.is_empty() { view.name } else { view.host }, view.address))
            }
            None if !is_refused => Err(Status::not_found(format!("there is no node {node}"))),
            _ => Err(Status::unavailable(format!("the address of {node} is not known yet"))),
        }
    }

    fn routes(&self) -> MutexGuard<'_, HashMap<String, NodeRoute>> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Connecting a UDP socket sends nothing, and makes the kernel choose a source address.
fn source_for(target: &SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Maps every broken connection to UNAVAILABLE, which tells the caller to try again.
fn pass_on(node: &str, status: Status) -> Status {
    match is_broken(&status) {
        true => Status::unavailable(format!("cannot reach {node}: {}", status.message())),
        false => Status::new(status.code(), status.message()),
    }
}
