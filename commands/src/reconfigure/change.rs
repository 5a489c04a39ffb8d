//! Works out the configuration that a parsed `slurm.conf` gives in the log's format, and commits
//! it.

use anyhow::{Context, Result};
use muster_client::BlockingClient;
use muster_proto::format;
use muster_proto::v1::command::Action;
use muster_proto::v1::{self, Refusal, reply};
use muster_slurm::config;
use muster_slurm::config::ParsedConfig;
use muster_slurm::refusal::Code;

use super::check::{ensure_acceptable, warn};

pub fn log_format(client: &mut BlockingClient) -> Result<u32> {
    let formats = client.controllers()?.into_iter().map(|status| status.format);
    formats.filter(|&format| format > 0).max().context("no controller answers")
}

/// The configuration that a file would give the cluster, ready to commit.
pub struct ConfigChange {
    pub config: v1::Config,
    /// Lines that name the limits that the change turns off, and the file's settings that it leaves
    /// out.
    pub notices: Vec<String>,
}

impl ConfigChange {
    /// Works out the change from `old`, and warns on standard error of the file's settings that
    /// have no effect.
    pub fn new(
        format: u32,
        old: &v1::Config,
        parsed: ParsedConfig,
        is_start: bool,
    ) -> Result<Self> {
        // Log format 1 accepted unsupported settings with a warning, so they must not stop an
        // upgrade or a start.
        let is_inherited = old.ignored.is_none() && old.source == parsed.config.source;
        ensure_acceptable(&parsed, format == 1 || is_start && is_inherited)?;
        warn(&parsed);

        let has_losses = parsed.refused().next().is_some();
        if has_losses {
            eprintln!(
                "muster: warning: with the log in format 2, `muster config apply` refuses this file \
                 until MusterIgnore accepts these settings"
            );
        }
        let mut file = parsed.config;
        config::keep_dynamic(old, &mut file);
        file.ignored.take_if(|_| has_losses || format == 1);
        let mut wanted = file.clone();
        config::keep_partitions(old, &mut wanted);
        let mut config = wanted.clone();
        format::lower(&mut config, format);

        let before = Some(old).filter(|old| !old.cluster_name.is_empty());
        let off = config::turned_off(before, &config).into_iter();
        let mut notices =
            Vec::from_iter(off.map(|resource| format!("Turns off the limit on jobs' {resource}.")));
        let kept = config::differences(&wanted, &file).into_iter();
        notices.extend(kept.map(|line| format!("Not applied, because of ReconfigFlags: {line}")));
        let waiting = config::differences(&config, &wanted);
        notices.extend(waiting.iter().map(|line| format!("Waits for `muster upgrade`: {line}")));
        if !waiting.is_empty() {
            eprintln!(
                "muster: warning: the log is in format {format}, so the settings that wait do not act, \
                 even those that keep users out. After `muster upgrade`, run `muster config apply` again"
            );
        }
        Ok(Self { config, notices })
    }

    pub fn commit(&self, client: &mut BlockingClient) -> Result<()> {
        match client.execute(Action::Configure(self.config.clone()))? {
            reply::Result::Refused(refusal) => {
                Err(ConfigRefused(refusal)).context("nothing was changed")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn rehearse(&self, client: &mut BlockingClient) -> Result<v1::Rehearsal> {
        let rehearsal = crate::rehearsal::ask(client, [Action::Configure(self.config.clone())])?;
        rehearsal.map_err(ConfigRefused).context("nothing was changed")
    }
}

/// The leader did not take a configuration.
#[derive(Debug, thiserror::Error)]
#[error("{}", crate::queries::refusals::refusal_text(.0))]
pub struct ConfigRefused(Refusal);

impl ConfigRefused {
    /// Whether the refusal is of the user, regardless of the host that the request came from.
    pub(crate) fn denies_the_user(&self) -> bool {
        self.0.code() == Code::AccessDenied && self.0.detail.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const FILE: &str = "NodeName=n1 RealMemory=9\nPartitionName=p Nodes=n1 ExclusiveUser=YES\n";

    fn change(format: u32, old: &v1::Config, lines: &str, is_start: bool) -> Result<ConfigChange> {
        let path = Path::new("/slurm.conf");
        let mut read = |asked: &Path| -> std::io::Result<Vec<u8>> {
            let text = (asked == path).then(|| format!("{FILE}{lines}").into_bytes());
            text.ok_or(std::io::ErrorKind::NotFound.into())
        };
        let mut parsed =
            config::inspect(path, config::ConfigFiles { read: &mut read, glob: &|_| vec![] });
        config::set_source(&mut parsed.config, path);
        ConfigChange::new(format, old, parsed, is_start)
    }

    #[test]
    fn what_waits_for_the_upgrade_is_named_and_is_a_change_after_it() {
        let waiting = "PartitionName=p: ExclusiveUser NO -> YES";
        for flags in ["", "ReconfigFlags=KeepPartInfo"] {
            let early = change(1, &v1::Config::default(), flags, false).unwrap();
            assert!(format::lower(&mut early.config.clone(), 1).is_empty());
            assert_eq!(
                early.notices.last().unwrap(),
                &format!("Waits for `muster upgrade`: {waiting}")
            );
            let again = change(1, &early.config, flags, false).unwrap();
            assert_eq!((&again.config, &again.notices), (&early.config, &early.notices));

            let late = change(2, &early.config, flags, false).unwrap();
            assert!(late.notices.is_empty());
            assert_eq!(config::differences(&early.config, &late.config).last().unwrap(), waiting);
        }
    }

    #[test]
    fn a_loss_that_format_1_took_stops_no_start() {
        let loss = "MCSPlugin=mcs/user";
        let early = change(1, &v1::Config::default(), loss, false).unwrap().config;
        let started = change(2, &early, loss, true).unwrap().config;
        assert_eq!(change(2, &started, loss, true).unwrap().config, started);
        assert!(change(2, &started, loss, false).is_err());

        let checked = change(2, &started, "", false).unwrap().config;
        assert!(change(2, &checked, loss, true).is_err());
    }
}
