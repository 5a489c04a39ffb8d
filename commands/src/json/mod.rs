//! Slurm's v0.0.42 schema, which `--json` and the REST API share. Each submodule turns views into
//! records, and this one writes the document around them, with each record on a line of its own.
//!
//! A key for a feature that Muster lacks has the value that Slurm gives it when the feature is unused.

pub mod accounting;
pub mod cluster;
pub mod directory;
pub mod queue;
pub mod statistics;
mod values;

use std::io;

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::{Answer, User};
use serde_json::{Map, Value as Json};
pub(crate) use values::record;
pub use values::{TresIds, flags, number, text, time};

use crate::host::users;
use crate::options::{Opt, OptionSetter, OptionValue, RELEASE, set};
use crate::table::TableWriter;

pub const SCHEMA: &str = "v0.0.42";

/// What a document lists: the key of the list, and the keys beside it that give the time of the answer.
#[derive(Clone, Copy)]
pub struct Topic(pub &'static str, pub &'static [&'static str]);

pub const JOBS: Topic = Topic("jobs", &["last_backfill", "last_update"]);
pub const STEPS: Topic = Topic("steps", &["last_update"]);
pub const NODES: Topic = Topic("nodes", &["last_update"]);
pub const PARTITIONS: Topic = Topic("partitions", &["last_update"]);
pub const RESERVATIONS: Topic = Topic("reservations", &["last_update"]);
pub const LICENSES: Topic = Topic("licenses", &["last_update"]);

/// A list with no time beside it.
pub const fn plain(key: &'static str) -> Topic {
    Topic(key, &[])
}

/// All that a document says apart from its records.
#[derive(Debug, Default)]
pub struct Envelope {
    pub cluster: String,
    pub now_ms: i64,
    pub client: User,
    pub source: String,
    pub command: Vec<String>,
    pub errors: Vec<Json>,
    pub warnings: Vec<Json>,
}

impl Envelope {
    /// For the command that this process is.
    fn of_command(answer: &Answer) -> Self {
        let uid = users::current_uid();
        let client = muster_os::nss::look_up_user(uid).ok().flatten();
        Self {
            cluster: answer.cluster_name.clone(),
            now_ms: answer.now_ms,
            client: client.unwrap_or_else(|| User { name: uid.to_string(), ..User::default() }),
            source: String::new(),
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            errors: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// `fields` with the envelope's own keys. Anything but an object counts as no fields.
    pub fn around(&self, fields: Json) -> Map<String, Json> {
        let mut version = RELEASE.split('.');
        let own = record!(
            "meta.plugin.type" => "openapi/slurmctld",
            "meta.plugin.name" => "Muster",
            "meta.plugin.data_parser" => format!("data_parser/{SCHEMA}"),
            "meta.plugin.accounting_storage" => "accounting_storage/slurmdbd",
            "meta.client.source" => &*self.source,
            "meta.client.user" => &*self.client.name,
            "meta.client.group" => &*self.client.group,
            "meta.command" => self.command.clone(),
            "meta.slurm.version.major" => version.next(),
            "meta.slurm.version.minor" => version.next(),
            "meta.slurm.version.micro" => version.next(),
            "meta.slurm.release" => RELEASE,
            "meta.slurm.cluster" => &*self.cluster,
            "errors" => self.errors.clone(),
            "warnings" => self.warnings.clone(),
        );
        let objects = [own, fields].into_iter().filter_map(|json| match json {
            Json::Object(keys) => Some(keys),
            _ => None,
        });
        objects.flatten().collect()
    }

    /// Writes a document with a list, one record at a time.
    pub fn write_list(
        &self,
        mut write: impl FnMut(&str) -> io::Result<()>,
        Topic(key, stamps): Topic,
        records: impl IntoIterator<Item = Json>,
    ) -> io::Result<()> {
        let stamps = stamps.iter().map(|key| (*key, time(self.now_ms)));
        let head = serialise(&self.around(stamps.collect()).into());
        write(&format!("{},\"{key}\":[", head.strip_suffix('}').unwrap_or(&head)))?;
        for (nth, record) in records.into_iter().enumerate() {
            write(if nth == 0 { "\n" } else { ",\n" })?;
            write(&serialise(&record))?;
        }
        write("\n]}\n")
    }

    pub fn document(&self, fields: Json) -> String {
        serialise(&self.around(fields).into()) + "\n"
    }
}

/// Writes a command's list.
pub fn write(
    page: &mut TableWriter,
    answer: &Answer,
    topic: Topic,
    records: impl IntoIterator<Item = Json>,
) -> io::Result<()> {
    Envelope::of_command(answer).write_list(|text| page.literal(text), topic, records)
}

/// Prints a command's document that is no list.
pub fn print(answer: &Answer, fields: Json) -> Result<(), Exit> {
    console::print(Envelope::of_command(answer).document(fields))
}

/// Escapes the control characters that JSON allows and that a terminal would act on.
fn serialise(json: &Json) -> String {
    let text = json.to_string();
    let escape =
        |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text }
}

/// The row of `--json`. `set` must call [`choose`].
pub fn option<S>(set: OptionSetter<S>) -> Opt<S> {
    Opt::optional("json", "list|v0.0.42")
        .does("Every field, as JSON in Slurm's schema v0.0.42", set)
}

pub fn yaml<S>() -> Opt<S> {
    Opt::optional("yaml", "SCHEMA")
}

/// Turns JSON on, unless the option names another schema.
pub fn choose(is_json: &mut bool, schema: OptionValue) -> Result<(), Exit> {
    match schema.text().trim_start_matches("data_parser/") {
        "" | SCHEMA => set(is_json, true),
        "list" => console::print(format!("data_parser/{SCHEMA}\n")).and(Err(Exit::silent(0))),
        other => {
            Err(Exit::error(format!("the schema {other} is not supported; Muster writes {SCHEMA}")))
        }
    }
}
