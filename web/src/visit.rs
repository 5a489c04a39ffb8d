//! One request for a page: what it asks, and the cluster as of its moment.

use jiff::tz::TimeZone;
use muster_client::Connection;
use muster_client::console::Exit;
use muster_commands::views::node::Node;
use muster_proto::v1::Answer;
use muster_proto::v1::query::Subject;
use muster_slurm::syntax::{hostlist, moment};
use muster_slurm::units::Time;

use super::address::{Address, Param};

/// Why a page cannot be shown, in words for its reader.
pub enum Trouble {
    Refused(String),
    Away(String),
}

impl From<Exit> for Trouble {
    fn from(exit: Exit) -> Self {
        let trouble = if exit.is_outage { Self::Away } else { Self::Refused };
        trouble(exit.to_string())
    }
}

impl From<muster_client::Error> for Trouble {
    fn from(error: muster_client::Error) -> Self {
        Self::Away(error.to_string())
    }
}

pub struct Visit<'a> {
    pub address: &'a Address,
    pub connection: Connection,
    pub zone: TimeZone,
    /// Of the first answer. Whatever comes after it is news.
    pub heading: Option<Heading>,
}

#[derive(Default)]
pub struct Heading {
    pub cluster: String,
    pub index: u64,
    pub now_ms: i64,
}

impl Visit<'_> {
    pub async fn read(&mut self, subject: Subject) -> Result<Answer, Trouble> {
        let answer = muster_commands::refusals::granted(self.connection.read(subject).await?)?;
        let (cluster, index, now_ms) = (answer.cluster_name.clone(), answer.index, answer.now_ms);
        self.heading.get_or_insert(Heading { cluster, index, now_ms });
        Ok(answer)
    }

    pub fn time(&self, time_ms: i64) -> String {
        moment::format(Time(time_ms), &self.zone).replace('T', " ")
    }

    /// Those that the address names, or all.
    pub fn nodes<'n>(&self, cluster: &'n Answer) -> Result<Vec<Node<'n>>, Trouble> {
        let named = hostlist::expand(self.address.get(Param::Nodes));
        let mut named = named.map_err(|cause| Trouble::Refused(cause.to_string()))?;
        named.sort();
        let mut nodes = Node::all(cluster);
        nodes.retain(|node| named.is_empty() || named.binary_search(&node.config.name).is_ok());
        Ok(nodes)
    }
}
