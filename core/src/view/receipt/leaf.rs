//! The text of a leaf: a heading, and lines that each have a key, a space and a value.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::str::FromStr;

use prost::Message;

use super::record::JobRecord;

const HEADING: &str = "muster leaf v1\n";

/// One event, with a record as the event left it. The leaf's bytes are its [`text`](Self::text).
#[derive(Clone, PartialEq, Message)]
pub struct Leaf {
    /// The index of the event's entry.
    #[prost(uint64, tag = "1")]
    pub entry: u64,
    #[prost(int64, tag = "2")]
    pub time_ms: i64,
    /// The event's salted hash, in hexadecimal. It keeps a leaf from being guessed from its own hash.
    #[prost(string, tag = "3")]
    pub event: String,
    #[prost(message, optional, tag = "4")]
    pub record: Option<JobRecord>,
}

struct LeafWriter(String);

impl LeafWriter {
    /// A line without a value is left out.
    fn line(&mut self, key: &str, value: impl Display) -> fmt::Result {
        let start = self.0.len();
        writeln!(self.0, "{key} {value}")?;
        if self.0.len() == start + key.len() + " \n".len() {
            self.0.truncate(start);
        }
        Ok(())
    }

    fn optional(&mut self, key: &str, value: Option<impl Display>) -> fmt::Result {
        value.map_or(Ok(()), |value| self.line(key, value))
    }

    fn leaf(&mut self, leaf: &Leaf) -> fmt::Result {
        self.line("entry", leaf.entry)?;
        self.line("time-ms", leaf.time_ms)?;
        self.line("event", &leaf.event)?;
        leaf.record.iter().try_for_each(|record| self.record(record))
    }

    fn record(&mut self, record: &JobRecord) -> fmt::Result {
        let run = record.run.as_ref();
        self.line("job", record.job)?;
        self.line("attempt", record.attempt)?;
        if let Some(tasks) = &record.tasks {
            self.line("array", tasks.array)?;
            self.line("task-count", tasks.count)?;
            self.line("tasks", tasks.list())?;
        }
        self.optional("imported", record.is_imported.then_some("yes"))?;
        self.line("name", &record.name)?;
        self.line("user", &record.user)?;
        self.line("uid", record.uid)?;
        self.line("account", &record.account)?;
        self.line("qos", &record.qos)?;
        self.line("partition", run.map_or(&record.partitions, |run| &run.partition))?;
        self.optional("limit-minutes", record.limit_minutes)?;
        self.line("state", record.state().as_str_name().trim_start_matches("JOB_STATE_"))?;
        self.line("submit-ms", record.submit_ms)?;
        self.optional("start-ms", run.map(|run| run.start_ms))?;
        self.optional("end-ms", record.end_ms)?;
        self.optional("elapsed-s", record.elapsed_s())?;
        if let Some(run) = run {
            self.line("suspended-ms", run.suspended_ms)?;
            self.line("nodes", run.nodes)?;
            self.line("node-list", &run.node_list)?;
            self.line("cpus", run.cpus)?;
            self.line("memory-mib", run.memory_mib)?;
            self.line("gpus", run.gpus)?;
            self.line("other-tres", &run.other_tres)?;
            self.line("billing-millionths", run.billing_millionths)?;
            self.line("usage-factor-millionths", run.usage_factor_millionths)?;
        }
        let lost_nodes = run.map(|run| run.lost_nodes).filter(|count| *count > 0);
        self.optional("lost-nodes", lost_nodes)?;
        if record.attempt > 0 && !record.is_imported || lost_nodes.is_some() {
            self.line("earlier-cpu-s", record.earlier_cpu_s)?;
            self.line("earlier-billing-millionths-s", record.earlier_billing_millionths_s)?;
        }
        Ok(())
    }
}

impl Leaf {
    pub fn text(&self) -> String {
        let mut writer = LeafWriter(HEADING.into());
        writer.leaf(self).expect("a string takes any text");
        writer.0
    }
}

/// The values in a leaf's text, by their keys.
pub struct LeafLines<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> LeafLines<'a> {
    pub fn parse(leaf: &'a [u8]) -> Option<Self> {
        let lines = str::from_utf8(leaf).ok()?.strip_prefix(HEADING)?.split_terminator('\n');
        lines.map(|line| line.split_once(' ')).collect::<Option<_>>().map(Self)
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).copied()
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }
}
