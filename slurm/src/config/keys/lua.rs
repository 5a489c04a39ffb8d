//! The keys for `job_submit.lua`, and what is known of that script without running it.

use std::collections::BTreeSet;

use muster_proto::v1::{Config, LuaFilter};

use crate::config::check::ensure;
use crate::config::table::key::{ConfigKey, put, shown_key, unsupported};
use crate::config::table::unbuilt::{UnbuiltRule, restricts};
use crate::config::table::value::{ValueError, either, is_any, list};
use crate::syntax::{ExpectedSyntax, look_up};

pub const FILE_NAME: &str = "job_submit.lua";
pub const KEY: &str = "JobSubmitPlugins";
/// The limit on the script and its modules together.
pub const TEXT_BYTES: usize = 1 << 20;
pub const MODULES: usize = 256;

pub static NO_SCRIPT: UnbuiltRule =
    restricts("", "no job_submit.lua is beside this file, so no job would be amended or refused");

pub const KEYS: &[ConfigKey<Config>] = &[
    shown_key(KEY, plugins, |c| either(c.lua_filter.is_some(), "lua", "(null)")),
    shown_key("JobSubmitGresPrefix", set_gres_prefix, |c| {
        (c.lua_filter.is_some() || c.has_gres_colon).then(|| gres_prefix(c).into())
    }),
];

/// The reader fills in the script once `slurm.conf` has been read.
fn plugins(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let (lua, others): (Vec<_>, Vec<_>) =
        list(text).partition(|name| is_any(name, &["lua", "job_submit/lua"]));
    config.lua_filter = lua.first().map(|_| LuaFilter::default());
    unsupported(others)
}

fn set_gres_prefix(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let has_colon = look_up(&[("gres/", false), ("gres:", true)], text);
    put(&mut config.has_gres_colon, has_colon.ok_or(ExpectedSyntax("gres/ or gres:")))
}

/// What begins each generic resource in the texts that the script reads.
pub fn gres_prefix(config: &Config) -> &'static str {
    if config.has_gres_colon { "gres:" } else { "gres/" }
}

pub fn check(filter: &LuaFilter) -> Result<(), String> {
    let modules = filter.modules.iter().map(|(name, text)| name.len() + text.len());
    ensure!(
        filter.script.len() + modules.sum::<usize>() <= TEXT_BYTES,
        "{FILE_NAME} and its modules are larger than {} MiB",
        TEXT_BYTES >> 20
    );
    ensure!(filter.modules.len() <= MODULES, "{FILE_NAME} has more than {MODULES} modules");
    // `muster config export` makes a path of each name.
    ensure!(filter.modules.keys().all(|name| is_module_name(name)), "a module has a bad name");
    Ok(())
}

fn is_module_name(name: &str) -> bool {
    name.split(['.', '/']).all(|part| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    })
}

/// Names each of the script's files that differs. It never quotes them.
pub fn differences(old: &Config, new: &Config) -> Vec<String> {
    let Some((old, new)) = old.lua_filter.as_ref().zip(new.lua_filter.as_ref()) else {
        return Vec::new();
    };
    if old.script.is_empty() && old != new {
        return vec![format!("{FILE_NAME}: not compared, since you may not read the cluster's")];
    }
    let script = (old.script != new.script).then(|| format!("{FILE_NAME}: changed"));
    let names = BTreeSet::from_iter(old.modules.keys().chain(new.modules.keys()));
    let modules = names.into_iter().filter_map(|name| {
        let what = match (old.modules.get(name), new.modules.get(name)) {
            (None, _) => "added",
            (_, None) => "removed",
            (before, after) => (before != after).then_some("changed")?,
        };
        Some(format!("{FILE_NAME} module {name}: {what}"))
    });
    script.into_iter().chain(modules).collect()
}

/// The names in `require "NAME"`, `require("NAME")` and `pcall(require, "NAME")`. A name that the
/// script computes is not found.
pub fn required_modules(text: &[u8]) -> BTreeSet<String> {
    let quoted = |rest: &str| {
        let rest = rest.trim_start_matches([' ', '\t', '(', ',']).strip_prefix(['"', '\''])?;
        let (name, _) = rest.split_once(['"', '\''])?;
        is_module_name(name).then(|| name.to_owned())
    };
    let text = String::from_utf8_lossy(text);
    let code = text.split(['\r', '\n']).filter_map(|line| line.split("--").next());
    code.flat_map(|line| line.split("require").skip(1)).filter_map(quoted).collect()
}
