//! The cluster-wide keys for the programs that controllers run, for witnesses, for certificates, and
//! for the retention of scripts.

use muster_proto::v1::Config;
use muster_proto::v1::job_programs::Completion;

use crate::config::bounds::CERTIFICATE_LIFETIMES_S;
use crate::config::table::key::{ConfigKey, key, put};
use crate::config::table::value::{
    ValueError, is_unlimited, joined, list, positive, program, whole,
};
use crate::syntax::{ExpectedSyntax, duration};

/// The limit on `SubmitFilterTimeout`. A command waits 15 s for each try, so it would miss the
/// result of a longer wait.
const LONGEST_FILTER_S: u32 = 10;
const LONGEST_DOMAIN: usize = 253;
const MOST_WITNESSES: usize = 8;
const LONGEST_URL: usize = 1024;

pub const KEYS: &[ConfigKey<Config>] = &[
    key("CertificateLifetime", certificate_lifetime)
        .shown(|c| Some(duration::padded(c.certificate_lifetime_s))),
    key("HeadInterval", |c: &mut Config, v| put(&mut c.head_interval_s, positive(v)))
        .shown(|c| Some(format!("{} sec", c.head_interval_s)))
        .defaults_to("3600"),
    key("HeadProgram", |c: &mut Config, v| put(&mut c.head_program, program(v)))
        .shown(|c| joined([c.head_program.clone()])),
    key("MailDomain", mail_domain).shown(|c| joined([c.mail_domain.clone()])),
    key("MailProg", |c: &mut Config, v| put(&mut c.mail_program, program(v)))
        .shown(|c| joined([c.mail_program.clone()])),
    key("ScriptRetention", script_retention).shown(show_script_retention),
    key("SubmitFilter", |c: &mut Config, v| put(&mut c.submit_filter, program(v)))
        .shown(|c| joined([c.submit_filter.clone()])),
    key("SubmitFilterTimeout", filter_timeout)
        .shown(|c| Some(format!("{} sec", c.submit_filter_timeout_s)))
        .defaults_to("5"),
    key("WitnessInterval", |c: &mut Config, v| put(&mut c.witness_interval_s, positive(v)))
        .shown(|c| (c.witness_interval_s > 0).then(|| format!("{} sec", c.witness_interval_s))),
    key("Witnesses", witnesses).shown(|c| joined(c.witnesses.iter().cloned())),
];

/// Every program that the configuration names, with its key. A `Prolog` or an `Epilog` may be a glob pattern.
pub fn named_programs(config: &Config) -> Vec<(&'static str, &str)> {
    let mut named = vec![
        ("HeadProgram", &config.head_program),
        ("MailProg", &config.mail_program),
        ("SubmitFilter", &config.submit_filter),
    ];
    if let Some(hooks) = &config.hooks {
        named.extend(
            [&hooks.prolog].into_iter().chain(&hooks.more_prologs).map(|path| ("Prolog", path)),
        );
        named.extend(
            [&hooks.epilog].into_iter().chain(&hooks.more_epilogs).map(|path| ("Epilog", path)),
        );
        named.push(("HealthCheckProgram", &hooks.health_check));
        named.push(("TaskProlog", &hooks.task_prolog));
        named.push(("TaskEpilog", &hooks.task_epilog));
    }
    let lines = config.job_container.iter().flat_map(|file| &file.lines);
    for settings in lines.filter_map(|line| line.settings.as_ref()) {
        named.extend(settings.init_script.iter().map(|path| ("InitScript", path)));
        named.extend(settings.clone_script.iter().map(|path| ("CloneNSScript", path)));
        named.extend(settings.clone_epilog.iter().map(|path| ("CloneNSEpilog", path)));
    }
    if let Some(power) = &config.power {
        named.push(("ResumeProgram", &power.resume_program));
        named.push(("SuspendProgram", &power.suspend_program));
        named.push(("ResumeFailProgram", &power.resume_fail_program));
    }
    if let Some(programs) = &config.job_programs {
        named.extend(programs.prologs.iter().map(|path| ("PrologSlurmctld", path)));
        named.extend(programs.epilogs.iter().map(|path| ("EpilogSlurmctld", path)));
        if programs.completion() == Completion::Script {
            named.push(("JobCompLoc", &programs.completion_path));
        }
    }
    named
        .into_iter()
        .filter(|(_, path)| !path.is_empty())
        .map(|(key, path)| (key, &**path))
        .collect()
}

fn mail_domain(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let is_sound = text.len() <= LONGEST_DOMAIN
        && text.chars().all(|c| c.is_alphanumeric() || ".-".contains(c));
    put(
        &mut config.mail_domain,
        is_sound.then(|| text.into()).ok_or(ExpectedSyntax("a domain name")),
    )
}

/// Every user can read the configuration, so a URL may hold no password.
fn witnesses(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let is_url = |url: &String| {
        let rest = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._~:/[]%".contains(c);
        url.len() <= LONGEST_URL
            && rest.is_some_and(|rest| !rest.starts_with(['/', ':']) && rest.chars().all(is_plain))
    };
    let mut urls = Vec::from_iter(list(text).map(|url| url.trim_end_matches('/').to_owned()));
    urls.sort();
    urls.dedup();
    let is_sound = urls.len() <= MOST_WITNESSES && urls.iter().all(is_url);
    let expected =
        ExpectedSyntax("up to 8 URLs such as https://HOST:PORT/PATH, with no user or query");
    put(&mut config.witnesses, is_sound.then_some(urls).ok_or(expected))
}

/// A bare number is refused. Read as minutes, it could lock out any host that was off for an hour.
fn certificate_lifetime(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let seconds = text.contains([':', '-']).then(|| duration::parse_seconds(text).ok()).flatten();
    let seconds = seconds.filter(|seconds| CERTIFICATE_LIFETIMES_S.contains(seconds));
    let expected = ExpectedSyntax("from 0:01:00 to 3650-0, as DAYS-HOURS or HOURS:MINUTES:SECONDS");
    put(&mut config.certificate_lifetime_s, seconds.ok_or(expected))
}

/// A bare number is refused. Other keys read a bare number as minutes, which would erase scripts
/// too soon.
fn script_retention(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let seconds = match text {
        _ if text.is_empty() || is_unlimited(text) => Ok(None),
        _ if text.contains([':', '-']) => duration::parse_seconds(text).map(Some),
        _ => Err(ExpectedSyntax("DAYS-HOURS such as 90-0, HOURS:MINUTES:SECONDS or UNLIMITED")),
    };
    config.keeps_environments = !text.is_empty();
    put(&mut config.script_retention_s, seconds)
}

fn show_script_retention(config: &Config) -> Option<String> {
    let keeps_all = config.keeps_environments && !config.drops_scripts;
    let unlimited = keeps_all.then(|| "UNLIMITED".into());
    joined(config.script_retention_s.map(duration::padded).or(unlimited))
}

fn filter_timeout(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let seconds = whole(text).ok().filter(|seconds| (1..=LONGEST_FILTER_S).contains(seconds));
    put(&mut config.submit_filter_timeout_s, seconds.ok_or(ExpectedSyntax("seconds, from 1 to 10")))
}
