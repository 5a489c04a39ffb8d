//! Writes a configuration into a folder, and reads the files back to check them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use muster_proto::format;
use muster_proto::v1::Config;
use muster_slurm::config;

use super::{read_config, refusal_reasons};

pub struct ExportedConfig {
    /// `slurm.conf` is the first.
    pub files: Vec<PathBuf>,
    /// Why the files are refused, or what they would change. Empty if they give the same configuration.
    pub faults: Vec<String>,
}

/// No file is replaced, since a site's own has comments and settings that the log lacks.
pub fn export(committed: &Config, folder: &Path) -> Result<ExportedConfig> {
    if committed.lua_filter.as_ref().is_some_and(|filter| filter.script.is_empty()) {
        bail!("only root, administrators and auditors may read the cluster's job_submit.lua");
    }
    let (files, texts): (Vec<_>, Vec<_>) =
        config::export(committed).into_iter().map(|(name, text)| (folder.join(name), text)).unzip();
    if let Some(path) = files.iter().find(|path| path.symlink_metadata().is_ok()) {
        bail!("{} exists; name another folder", path.display());
    }
    for (path, text) in files.iter().zip(texts) {
        let folder = path.parent().unwrap_or(folder);
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let written = File::create_new(path).and_then(|mut file| file.write_all(&text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let mut parsed = read_config(&files[0])?;
    config::keep_dynamic(committed, &mut parsed.config);
    let mut faults = refusal_reasons(&parsed, false);
    // A configuration that was stored in format 1 lacks even the defaults of later settings.
    let mut lowered = parsed.config.clone();
    format::lower(&mut lowered, 1);
    let is_of_format_1 =
        committed.ignored.is_none() && config::differences(committed, &lowered).is_empty();
    if parsed.errors.is_empty() && !is_of_format_1 {
        faults.extend(config::differences(committed, &parsed.config));
    }
    Ok(ExportedConfig { files, faults })
}
