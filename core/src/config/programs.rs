//! The keys for the programs that the controllers run, which `cluster.rs` lists with the rest.

use muster_proto::v1::Config;

use super::key::{Fault, Key, key, put};
use super::value::{joined, program, whole};
use crate::syntax::Expected;

/// A command gives each of its tries 15 s, so it would never hear of a longer wait.
const LONGEST_FILTER_S: u32 = 10;
const LONGEST_DOMAIN: usize = 253;

pub const KEYS: &[Key<Config>] = &[
    key("MailDomain", mail_domain).shown(|c| joined([c.mail_domain.clone()])),
    key("MailProg", |c: &mut Config, v| put(&mut c.mail_program, program(v)))
        .shown(|c| joined([c.mail_program.clone()])),
    key("SubmitFilter", |c: &mut Config, v| put(&mut c.submit_filter, program(v)))
        .shown(|c| joined([c.submit_filter.clone()])),
    key("SubmitFilterTimeout", filter_timeout)
        .shown(|c| Some(format!("{} sec", c.submit_filter_timeout_s))),
];

fn mail_domain(config: &mut Config, text: &str) -> Result<(), Fault> {
    let is_sound = text.len() <= LONGEST_DOMAIN
        && text.chars().all(|c| c.is_alphanumeric() || ".-".contains(c));
    put(&mut config.mail_domain, is_sound.then(|| text.into()).ok_or(Expected("a domain name")))
}

fn filter_timeout(config: &mut Config, text: &str) -> Result<(), Fault> {
    let seconds = whole(text).ok().filter(|seconds| (1..=LONGEST_FILTER_S).contains(seconds));
    put(&mut config.submit_filter_timeout_s, seconds.ok_or(Expected("seconds, from 1 to 10")))
}
