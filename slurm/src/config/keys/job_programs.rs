//! The keys of the programs that the leader runs as jobs start and end, and of `scrontab`.

use muster_proto::v1::job_programs::Completion;
use muster_proto::v1::{Config, JobPrograms};

use crate::config::table::key::{ConfigKey, put, shown_key, unsupported};
use crate::config::table::value::{ValueError, is_any, joined, list, program};
use crate::syntax::look_up;

const COMPLETIONS: [(&str, Completion); 3] = [
    ("jobcomp/none", Completion::None),
    ("jobcomp/filetxt", Completion::File),
    ("jobcomp/script", Completion::Script),
];
const DEFAULT_FILE: &str = "/var/log/slurm_jobcomp.log";
const ENABLE: &str = "enable";
const EXPLICIT_SCANCEL: &str = "explicit_scancel";

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key(
        "EpilogSlurmctld",
        |c, v| add(&mut programs(c).epilogs, v),
        |c| joined(c.job_programs.iter().flat_map(|it| it.epilogs.clone())),
    ),
    shown_key(
        "PrologSlurmctld",
        |c, v| add(&mut programs(c).prologs, v),
        |c| joined(c.job_programs.iter().flat_map(|it| it.prologs.clone())),
    ),
    shown_key(
        "JobCompLoc",
        |c, v| put(&mut programs(c).completion_path, Ok(v.into())),
        |c| joined(c.job_programs.iter().map(|it| it.completion_path.clone())),
    ),
    shown_key("JobCompType", completion, |c| {
        let chosen = c.job_programs.as_ref().map(JobPrograms::completion).unwrap_or_default();
        COMPLETIONS.iter().find(|(_, kind)| *kind == chosen).map(|(name, _)| (*name).into())
    }),
    shown_key("ScronParameters", cron_parameters, |c| {
        let words = [(c.allows_crontabs, ENABLE), (c.guards_cron_jobs, EXPLICIT_SCANCEL)];
        joined(words.into_iter().filter(|(is_set, _)| *is_set).map(|(_, word)| word.into()))
    }),
];

/// Call this once all keys are read. Another `JobCompType`'s `JobCompLoc` is not kept, since it may be
/// an address with a password.
pub fn settle(config: &mut Config) {
    let programs = programs(config);
    match programs.completion() {
        Completion::None => programs.completion_path.clear(),
        Completion::File if programs.completion_path.is_empty() => {
            programs.completion_path = DEFAULT_FILE.into()
        }
        Completion::File | Completion::Script => {}
    }
    config.job_programs.take_if(|programs| *programs == JobPrograms::default());
}

fn programs(config: &mut Config) -> &mut JobPrograms {
    config.job_programs.get_or_insert_default()
}

/// Each line adds a program.
fn add(all: &mut Vec<String>, text: &str) -> Result<(), ValueError> {
    all.extend(Some(program(text)?).filter(|path| !path.is_empty()));
    Ok(())
}

fn completion(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let kind = look_up(&COMPLETIONS, text).or(look_up(&COMPLETIONS, &format!("jobcomp/{text}")));
    programs(config).set_completion(kind.unwrap_or_default());
    unsupported((kind.is_none() && !text.is_empty()).then_some(text))
}

fn cron_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.allows_crontabs = list(text).any(|word| is_any(word, &[ENABLE]));
    config.guards_cron_jobs = list(text).any(|word| is_any(word, &[EXPLICIT_SCANCEL]));
    unsupported(list(text).filter(|word| !is_any(word, &[ENABLE, EXPLICIT_SCANCEL])))
}
