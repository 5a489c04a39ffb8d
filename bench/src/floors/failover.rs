//! Times the two parts of a failover that are the kernel's and the transport's: opening a session for
//! each of 10,000 nodes, and ending a leader that has so many.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use futures_util::stream;
use muster::local::LocalCluster;
use muster_agent::link::ControllerStub;
use muster_proto::tls::Credentials;
use muster_proto::v1::{ProbeRequest, Report};

use super::bare_leader;
use crate::cluster::BenchCluster;
use crate::measure::raise_file_limit;

const NODES: usize = 10_000;
/// What a real leader has at that size.
const LEADERS_BYTES: usize = 2 << 30;

/// The leader's process. It prints a line once it serves, and ends with its input.
pub fn lead(site: &Path) -> Result<()> {
    let local = LocalCluster::at(Some(site))?;
    let address = &local.addresses()?[0];
    let _memory = std::hint::black_box(vec![1_u8; LEADERS_BYTES]);
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();
    let credentials = Credentials::load(&local.credentials(&address.name))?;
    bare_leader::serve(&credentials, &address.for_agents(), bare_leader::routes().0)?;
    println!("serving");
    std::io::stdin().lines().for_each(drop);
    Ok(())
}

pub fn run() -> Result<()> {
    raise_file_limit()?;
    let cluster = BenchCluster::new()?;
    let local = &cluster.local;
    let mut leader = Command::new(std::env::current_exe()?);
    leader.args(["floor", "bare-leader"]).arg(local.root());
    let mut leader = leader.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    BufReader::new(leader.stdout.take().context("no output")?).read_line(&mut String::new())?;
    let address = local.addresses()?[0].for_agents();
    let credentials = bare_leader::callers_credentials(local)?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut nodes = Vec::new();
        for _ in 0..NODES {
            let mut node = ControllerStub::new(credentials.dial_with_slow_pings(&address)?);
            node.probe(ProbeRequest::default()).await?;
            nodes.push(node);
        }

        let began = Instant::now();
        let open = async |mut node: ControllerStub| {
            node.probe(ProbeRequest::default()).await?;
            let mut orders = node.attend(stream::iter([Report::default()])).await?.into_inner();
            orders.message().await?;
            anyhow::Ok(orders)
        };
        let mut sessions = try_join_all(nodes.into_iter().map(open)).await?;
        println!("every node probes and opens a session  {:.2?}", began.elapsed());

        let began = Instant::now();
        leader.kill()?;
        join_all(sessions.iter_mut().map(|orders| orders.message())).await;
        println!("every node sees a killed leader end    {:.2?}", began.elapsed());
        Ok(leader.wait().map(drop)?)
    })
}
