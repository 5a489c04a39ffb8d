//! Writes the output of `--json`. Keys and types follow Slurm 22.05's v0.0.38 plugins, for the
//! features that Muster has. Each record is on a line of its own.

pub mod accounting;
pub mod cluster;
pub mod queue;

use std::io;

use serde_json::Value as Json;

use crate::table::{CellValue, TableWriter};

/// Builds a JSON object: `object!("key" => value, ...)`.
macro_rules! object {
    ($($key:literal => $value:expr),* $(,)?) => {
        serde_json::Value::Object(serde_json::Map::from_iter([
            $(($key.to_owned(), serde_json::Value::from($value))),*
        ]))
    };
}

use object;

pub fn write(
    page: &mut TableWriter,
    key: &str,
    records: impl IntoIterator<Item = Json>,
) -> io::Result<()> {
    let meta = object!(
        "plugin" => object!("type" => "openapi/v0.0.38", "name" => "Muster"),
        "Slurm" => object!(
            "version" => object!("major" => 22, "minor" => 5, "micro" => 8),
            "release" => crate::options::VERSION.trim_start_matches("slurm "),
        ),
    );
    page.literal(&format!("{{\"meta\":{meta},\"errors\":[],\"{key}\":["))?;
    for (nth, record) in records.into_iter().enumerate() {
        page.literal(if nth == 0 { "\n" } else { ",\n" })?;
        page.literal(&escape_controls(record.to_string()))?;
    }
    page.literal("\n]}\n")
}

/// Escapes the control characters that JSON allows and that a terminal would act on.
fn escape_controls(text: String) -> String {
    let escape =
        |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text }
}

fn text<'a>(value: impl Into<CellValue<'a>>) -> String {
    value.into().plain()
}

/// Seconds since 1970, or 0 for no time.
fn seconds(time_ms: impl Into<Option<i64>>) -> i64 {
    time_ms.into().unwrap_or(0).div_euclid(1000)
}
