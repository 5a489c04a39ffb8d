//! One request for a page: its URL, and a connection to the cluster as of the moment that it names.

use jiff::tz::TimeZone;
use maud::{Markup, html};
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_commands::queries;
use muster_commands::table::CellValue;
use muster_commands::views::node::{DisplayedNode, NodeDisplayState};
use muster_proto::v1::Answer;
use muster_proto::v1::query::Subject;
use muster_slurm::syntax::{duration, hostlist, moment};
use muster_slurm::units::Time;

use crate::url::{PageUrl, UrlParam};

/// Escapes the characters of a user's text that would hide or reorder their neighbours. The templates
/// escape HTML.
pub fn escaped<'a>(value: impl Into<CellValue<'a>>) -> String {
    visible(value.into().plain().as_bytes()).into()
}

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
    stamp: Option<AnswerStamp>,
    /// The error that a part of the page shows in place of its rows.
    pub refusal: Option<PageError>,
}

/// The cluster, log index and time that an answer was read at.
#[derive(Clone, Default)]
pub struct AnswerStamp {
    pub cluster: String,
    pub index: u64,
    pub now_ms: i64,
}

impl<'a> PageRequest<'a> {
    pub fn new(url: &'a PageUrl, connection: ClusterConnection) -> Self {
        Self { url, connection, zone: TimeZone::system(), stamp: None, refusal: None }
    }

    pub async fn read(&mut self, subject: Subject) -> Result<Answer, PageError> {
        let answer = queries::refusals::granted(self.connection.read(subject).await?)?;
        let cluster = answer.cluster_name.clone();
        let index = answer.index;
        let now_ms = answer.now_ms;
        self.stamp.get_or_insert(AnswerStamp { cluster, index, now_ms });
        Ok(answer)
    }

    /// Returns the stamp of the first answer, and asks for one if the page has had none.
    pub async fn stamp(&mut self) -> Result<AnswerStamp, PageError> {
        if self.stamp.is_none() {
            self.read(queries::name_query()).await?;
        }
        Ok(self.stamp.clone().unwrap_or_default())
    }

    /// Shows a refusal in place of a part's rows, so that the form which caused it stays beside it.
    pub fn or_refusal(&mut self, rows: Result<Markup, PageError>) -> Result<Markup, PageError> {
        let Err(PageError::Refused(words)) = rows else { return rows };
        let shown = html! { p.fault role="alert" { (escaped(&words)) } };
        self.refusal = Some(PageError::Refused(words));
        Ok(shown)
    }

    /// Writes a value of one of the commands' fields.
    pub fn cell(&self, value: CellValue) -> String {
        match value {
            CellValue::Time(time_ms) => self.time(time_ms),
            CellValue::Compact(seconds) => duration::compact(seconds),
            CellValue::Padded(seconds) => duration::padded(seconds),
            other => escaped(other),
        }
    }

    pub fn time(&self, time_ms: i64) -> String {
        moment::format(Time(time_ms), &self.zone).replace('T', " ")
    }

    /// Returns the nodes that the URL names or, if it names none, those that `sinfo` lists.
    pub fn nodes<'n>(&self, cluster: &'n Answer) -> Result<Vec<DisplayedNode<'n>>, PageError> {
        let named = hostlist::expand(self.url.get(UrlParam::Nodes));
        let mut named = named.map_err(|cause| PageError::Refused(cause.to_string()))?;
        named.sort();
        let mut nodes = DisplayedNode::all(cluster);
        nodes.retain(|node| match named.is_empty() {
            true => node.display_state() != NodeDisplayState::Future,
            false => named.binary_search(&node.config.name).is_ok(),
        });
        if nodes.is_empty() && !named.is_empty() {
            let list = self.url.get(UrlParam::Nodes);
            return Err(PageError::Refused(format!("No node is named {list}.")));
        }
        Ok(nodes)
    }
}
