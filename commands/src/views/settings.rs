//! The cluster's settings, as `scontrol show config` and `sacctmgr show config` list them.

use muster_proto::v1::{Answer, ControllerStatus};
use muster_slurm::config;

use crate::json::TresIds;
use crate::options::RELEASE;

/// The keys that tools look up and that no file changes, with what is true of Muster. The log is its
/// accounting database, and tools know such a thing by the name of Slurm's.
const FIXED: &[(&str, &str)] = &[
    ("AccountingStorageType", "accounting_storage/slurmdbd"),
    ("AcctGatherEnergyType", "(null)"),
    ("AuthAltTypes", "auth/jwt"),
    ("AuthType", "auth/muster"),
    ("BurstBufferType", "(null)"),
    ("FederationParameters", "(null)"),
    ("JobAcctGatherType", "jobacct_gather/cgroup"),
    ("JobCompType", "(null)"),
    ("MCSPlugin", "(null)"),
    ("ProctrackType", "proctrack/cgroup"),
    ("ResumeProgram", "(null)"),
    ("SLURM_VERSION", RELEASE),
    ("SuspendProgram", "(null)"),
    ("SuspendTime", "INFINITE"),
    ("SwitchType", "(null)"),
    ("TmpFS", "/tmp"),
];

/// Every key and value, in the order of the alphabet.
pub fn settings(answer: &Answer, controllers: &[ControllerStatus]) -> Vec<(String, String)> {
    let Some(config) = &answer.config else { return Vec::new() };
    let ids = TresIds::of(answer);
    let mut gres = Vec::from_iter(ids.names().filter_map(|name| name.strip_prefix("gres/")));
    gres.retain(|name| !["gpumem", "gpuutil"].contains(name));
    let or_null = |text: String| if text.is_empty() { "(null)".into() } else { text };
    let derived = [
        ("AccountingStorageTRES", Vec::from_iter(ids.names()).join(",")),
        ("GresTypes", or_null(gres.join(","))),
        ("MaxNodeCount", config.nodes.len().to_string()),
        ("SLURM_CONF", or_null(String::from_utf8_lossy(&config.source).into())),
    ];
    let fixed = FIXED.iter().map(|(key, value)| (*key, (*value).to_owned()));
    let named = config::describe(config).into_iter().chain(derived).chain(fixed);
    let hosts =
        controllers.iter().enumerate().map(|(index, ControllerStatus { name, address, .. })| {
            let address = address.rsplit_once(':').map_or(&**address, |(host, _)| host);
            (format!("SlurmctldHost[{index}]"), format!("{name}({address})"))
        });
    let mut all = Vec::from_iter(named.map(|(key, value)| (key.to_owned(), value)).chain(hosts));
    all.sort_by_key(|(key, _)| key.to_ascii_lowercase());
    all.dedup_by(|later, first| later.0.eq_ignore_ascii_case(&first.0));
    all
}
