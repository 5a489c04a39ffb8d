//! Reads a `slurm.conf` from this host's disk, and checks the programs that it names.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use muster_slurm::config;
use muster_slurm::config::{ConfigFiles, ConfigNote, FileLine, ParsedConfig};
use nix::unistd::{AccessFlags, access};

/// Reads a `slurm.conf` and the files beside it. Their errors and warnings are part of the result.
pub fn read_config(path: &Path) -> Result<ParsedConfig> {
    let mut parsed =
        config::inspect(path, ConfigFiles { read: &mut read_bounded, glob: &matching });
    config::set_source(&mut parsed.config, &std::path::absolute(path)?);
    muster_slurm::usage_period::set_time_zone(&mut parsed.config, &jiff::tz::TimeZone::system());
    for (key, program) in config::named_programs(&parsed.config) {
        let Some(fault) = program_fault(key, Path::new(program)) else { continue };
        let named = parsed.supported.iter().find(|(_, it)| it.eq_ignore_ascii_case(key));
        let place = named.map_or_else(|| FileLine::whole(path), |(place, _)| place.clone());
        let effect = format!("names {program}, which {fault} on this host");
        parsed.notes.push(ConfigNote::warning(place, key, effect));
    }
    if let Some(findings) = parsed.config.lua_filter.as_ref().map(muster_lua::check) {
        let place = FileLine::whole(&path.with_file_name(config::LUA_FILE_NAME));
        for mut error in findings.errors {
            error.place.file = path.with_file_name("").join(&error.place.file).into();
            parsed.errors.push(error);
        }
        let warning = |it| {
            ConfigNote::warning(
                place.clone(),
                "JobSubmitPlugins",
                format!("runs a script that {it}"),
            )
        };
        parsed.notes.extend(findings.warnings.into_iter().map(warning));
    }
    parsed.notes.sort_by_key(|note| note.kind);
    Ok(parsed)
}

fn program_fault(key: &str, program: &Path) -> Option<&'static str> {
    let found = match key {
        "Prolog" | "Epilog" => matching(program),
        _ => Vec::from_iter(program.exists().then(|| program.to_owned())),
    };
    let runs = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    match found.is_empty() {
        true => Some("does not exist"),
        false => (!found.iter().all(runs)).then_some("cannot be run"),
    }
}

/// The paths that match a pattern. Hidden files are left out, as a shell does.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten().collect()
}

/// Reads at most one byte more than the parser accepts, which is enough for the parser to refuse
/// the file.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(config::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
