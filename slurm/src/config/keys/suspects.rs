//! The keys with which a site has suspect nodes avoided or drained.

use muster_proto::v1::Config;

use crate::config::table::key::{ConfigKey, put, shown_key};
use crate::config::table::value::{ValueError, positive, whole};
use crate::syntax::{ExpectedSyntax, number};

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key(
        "SuspectAvoidWidth",
        |c, v| put(&mut c.suspect_avoid_width, whole(v)),
        |c| given(c.suspect_avoid_width, ""),
    ),
    shown_key("SuspectDrainLimit", drain_limit, |c| {
        given(c.suspect_drain_limit, "").or(given(c.suspect_drain_percent, "%"))
    }),
    shown_key(
        "SuspectInterval",
        |c, v| put(&mut c.suspect_interval_s, positive(v)),
        |c| given(c.suspect_interval_s, " sec"),
    ),
];

fn drain_limit(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let limit = match text.strip_suffix('%') {
        Some(digits) => number(digits).filter(|percent| *percent <= 100).map(|it| (0, it)),
        None => number(text).map(|count| (count, 0)),
    };
    (config.suspect_drain_limit, config.suspect_drain_percent) =
        limit.ok_or(ExpectedSyntax("a count of nodes, or a share of them such as 2%"))?;
    Ok(())
}

fn given(value: u32, unit: &str) -> Option<String> {
    (value > 0).then(|| format!("{value}{unit}"))
}
