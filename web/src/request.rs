//! One request for a page: its URL, and a connection to the cluster as of the moment that it names.

use jiff::tz::TimeZone;
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_commands::views::node::DisplayedNode;
use muster_proto::v1::Answer;
use muster_proto::v1::query::Subject;
use muster_slurm::syntax::{hostlist, moment};
use muster_slurm::units::Time;

use crate::url::{PageUrl, UrlParam};

/// Why a page cannot be shown, in words for its reader.
pub enum PageError {
    Refused(String),
    Unavailable(String),
}

impl From<Exit> for PageError {
    fn from(exit: Exit) -> Self {
        let variant = if exit.is_outage { Self::Unavailable } else { Self::Refused };
        variant(exit.to_string())
    }
}

impl From<muster_client::Error> for PageError {
    fn from(error: muster_client::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub struct PageRequest<'a> {
    pub url: &'a PageUrl,
    pub connection: ClusterConnection,
    pub zone: TimeZone,
    /// Taken from the first answer. The browser reloads the page when the log grows past this index.
    pub stamp: Option<AnswerStamp>,
}

/// The cluster, log index and time that an answer was read at.
#[derive(Default)]
pub struct AnswerStamp {
    pub cluster: String,
    pub index: u64,
    pub now_ms: i64,
}

impl PageRequest<'_> {
    pub async fn read(&mut self, subject: Subject) -> Result<Answer, PageError> {
        let answer =
            muster_commands::queries::refusals::granted(self.connection.read(subject).await?)?;
        let cluster = answer.cluster_name.clone();
        let index = answer.index;
        let now_ms = answer.now_ms;
        self.stamp.get_or_insert(AnswerStamp { cluster, index, now_ms });
        Ok(answer)
    }

    pub fn time(&self, time_ms: i64) -> String {
        moment::format(Time(time_ms), &self.zone).replace('T', " ")
    }

    /// Returns the nodes that the URL names, or all nodes if it names none.
    pub fn nodes<'n>(&self, cluster: &'n Answer) -> Result<Vec<DisplayedNode<'n>>, PageError> {
        let named = hostlist::expand(self.url.get(UrlParam::Nodes));
        let mut named = named.map_err(|cause| PageError::Refused(cause.to_string()))?;
        named.sort();
        let mut nodes = DisplayedNode::all(cluster);
        nodes.retain(|node| named.is_empty() || named.binary_search(&node.config.name).is_ok());
        Ok(nodes)
    }
}
