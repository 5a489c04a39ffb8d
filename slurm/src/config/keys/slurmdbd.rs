//! The keys of `slurmdbd.conf`. Only `PrivateData` has an effect, and no other value is kept or
//! shown.

use muster_proto::v1::Privacy;

use super::accounting;
use crate::config::table::key::{KeyTable, key};
use crate::config::table::unbuilt::{UnbuiltRule, met, not_needed, restricts, warns};
use crate::syntax::without_prefix;

pub const FILE_NAME: &str = "slurmdbd.conf";

/// The rule for a `slurmdbd.conf` that cannot be read. Usually only one user may read that file.
pub static UNREADABLE: UnbuiltRule =
    restricts("", "it cannot be read, so every user would see what its PrivateData hides");

pub const TABLE: KeyTable<Privacy> = KeyTable {
    place: FILE_NAME,
    supported: &[&[key("PrivateData", accounting::privacy)]],
    unbuilt: &[
        restricts("DisableCoordDBD", "coordinators could change their accounts and users"),
        warns("DefaultQOS", "an association's default QOS is set with sacctmgr"),
        warns(
            "JobPurge PurgeEventAfter PurgeEventMonths PurgeJobAfter PurgeJobMonths PurgeResvAfter
             PurgeStepAfter PurgeStepMonths PurgeSuspendAfter PurgeSuspendMonths PurgeTXNAfter
             PurgeTXNMonths PurgeUsageAfter PurgeUsageMonths StepPurge",
            "records are kept for ever",
        ),
        not_needed(
            "AllowNoDefAcct AllResourcesAbsolute ArchiveDir ArchiveEvents ArchiveJobs ArchiveResvs
             ArchiveScript ArchiveSteps ArchiveSuspend ArchiveTXN ArchiveUsage AuthAltParameters
             AuthAltTypes AuthInfo AuthType CommitDelay CommunicationParameters DbdAddr DbdBackupHost
             DbdHost DbdPort DebugFlags DebugLevel DebugLevelSyslog DisableArchiveCommands HashPlugin
             LogFile LogTimeFormat MaxPurgeLimit MaxQueryTimeRange MessageTimeout Parameters PidFile
             PluginDir SlurmUser StorageBackupHost StorageHost StorageLoc StorageParameters StoragePass
             StoragePassScript StoragePort StorageType StorageUser TCPTimeout TLSParameters TLSType
             TrackSlurmctldDown PrivateData=all|cloud|nodes|partitions",
        ),
        met("DisableCoordDBD=NO|FALSE|0 TrackWCKey"),
    ],
};

/// Whether the line sets `StoragePass`. That line is not parsed, so that no error can quote the
/// password.
pub fn holds_password(line: &[u8]) -> bool {
    without_prefix(String::from_utf8_lossy(line).trim_start(), "StoragePass").is_some()
}
