//! The routes for controllers, nodes, partitions, reservations, licences and shares.

use std::time::Instant;

use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, DiagnosticsQuery, DirectoryQuery};
use muster_slurm::associations::Associations;
use muster_slurm::refusal::Code;
use serde_json::Value as Json;

use super::fields::{self, NODE};
use super::{RestCall, RestError};
use crate::accounting::association_tree::tree;
use crate::json::directory::DirectoryRecords;
use crate::json::{self, TresIds};
use crate::scontrol::update;
use crate::views::license::DisplayedLicense;
use crate::views::node::DisplayedNode;
use crate::views::partition::PartitionSizes;
use crate::views::reservation::DisplayedReservation;

fn pings(call: &RestCall) -> Result<Vec<Json>, RestError> {
    let began = Instant::now();
    let controllers = call.client().controllers()?;
    Ok(json::cluster::pings(&controllers, began.elapsed().as_micros() as u64))
}

pub fn ping(call: &mut RestCall) -> Result<(), RestError> {
    call.list(json::plain("pings"), pings(call)?)
}

/// The controllers keep the accounts too.
pub fn ping_accounting(call: &mut RestCall) -> Result<(), RestError> {
    let brief = |ping: Json| {
        Json::from_iter(
            ["hostname", "responding", "latency", "primary"].map(|key| (key, ping[key].clone())),
        )
    };
    call.list(json::plain("pings"), pings(call)?.into_iter().map(brief))
}

pub fn diag(call: &mut RestCall) -> Result<(), RestError> {
    let answer = call.read(Subject::Diagnostics(DiagnosticsQuery::default()))?;
    call.document(json::statistics::statistics(
        &answer.diagnostics.unwrap_or_default(),
        answer.now_ms,
    ))
}

fn load(call: &RestCall) -> Result<Answer, RestError> {
    call.read(Subject::Cluster(ClusterQuery::default()))
}

pub fn nodes(call: &mut RestCall) -> Result<(), RestError> {
    let answer = load(call)?;
    let mut nodes = DisplayedNode::all(&answer);
    nodes.retain(|node| call.is_named(&node.config.name));
    call.found(json::NODES, Code::InvalidNodeName, json::cluster::nodes(&answer, nodes))
}

pub fn update_nodes(call: &mut RestCall) -> Result<(), RestError> {
    let body = call.body()?;
    if let Some(key) =
        fields::unknown(&body, |key| NODE.iter().any(|field| field.key == key)).first()
    {
        return Err(RestError::invalid(format!("the field {key} cannot be changed")));
    }
    let mut settings = fields::settings(NODE, &body)?;
    settings.extend((!call.name.is_empty()).then(|| format!("NodeName={}", call.name)));
    update::nodes(&settings)?.into_iter().try_for_each(|action| call.execute(action).map(drop))?;
    call.document(Json::Null)
}

pub fn partitions(call: &mut RestCall) -> Result<(), RestError> {
    let answer = load(call)?;
    let sizes = PartitionSizes::new(&answer);
    let named = Vec::from_iter(
        answer.config.iter().flat_map(|it| &it.partitions).filter(|it| call.is_named(&it.name)),
    );
    call.found(
        json::PARTITIONS,
        Code::InvalidPartition,
        named.into_iter().map(|it| json::cluster::partition(it, &sizes)),
    )
}

pub fn reservations(call: &mut RestCall) -> Result<(), RestError> {
    let answer = load(call)?;
    let named = Vec::from_iter(
        DisplayedReservation::all(&answer).filter(|it| call.is_named(&it.reservation.name)),
    );
    call.found(
        json::RESERVATIONS,
        Code::InvalidReservation,
        named.iter().map(json::cluster::reservation),
    )
}

pub fn licenses(call: &mut RestCall) -> Result<(), RestError> {
    let answer = load(call)?;
    call.list(json::LICENSES, DisplayedLicense::all(&answer).map(json::cluster::license))
}

pub fn shares(call: &mut RestCall) -> Result<(), RestError> {
    let mut answer = call
        .read(Subject::Directory(DirectoryQuery { shares: true, ..DirectoryQuery::default() }))?;
    let directory = Associations::from(answer.directory.take().unwrap_or_default());
    let [accounts, users] = ["accounts", "users"].map(|key| call.parameter(key));
    let mut listed = tree(&directory);
    listed.retain(|it| {
        (accounts.is_empty() || accounts.contains(&&*it.account))
            && (users.is_empty() || it.user.is_empty() || users.contains(&&*it.user))
    });
    let records = DirectoryRecords {
        directory: &directory,
        cluster: &answer.cluster_name,
        ids: &TresIds::of(&load(call)?),
    };
    call.document(records.shares(&listed, &answer.shares))
}
