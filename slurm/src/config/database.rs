//! `slurmdbd.conf`, of which only `PrivateData` acts. Nothing else of it is kept or shown.

use muster_proto::v1::Privacy;

use super::key::{Table, key};
use super::sharing;
use super::unbuilt::{Unbuilt, met, not_needed, restricts, warns};
use crate::syntax::without_prefix;

pub const FILE_NAME: &str = "slurmdbd.conf";

/// It is usually readable by one user alone.
pub static UNREADABLE: Unbuilt =
    restricts("", "it cannot be read, so every user would see what its PrivateData hides");

pub const TABLE: Table<Privacy> = Table {
    place: FILE_NAME,
    supported: &[&[key("PrivateData", sharing::privacy)]],
    unbuilt: &[
        restricts("DisableCoordDBD", "coordinators could change their accounts and users"),
        warns("DefaultQOS", "an association's default QOS is set with sacctmgr"),
        warns(
            "JobPurge PurgeEventAfter PurgeEventMonths PurgeJobAfter PurgeJobMonths PurgeResvAfter
             PurgeStepAfter PurgeStepMonths PurgeSuspendAfter PurgeSuspendMonths PurgeTXNAfter
             PurgeTXNMonths PurgeUsageAfter PurgeUsageMonths StepPurge",
            "records are kept for ever",
        ),
        warns("TrackWCKey", "a wckey is only a label of its job"),
        not_needed(
            "AllowNoDefAcct AllResourcesAbsolute ArchiveDir ArchiveEvents ArchiveJobs ArchiveResvs
             ArchiveScript ArchiveSteps ArchiveSuspend ArchiveTXN ArchiveUsage AuthAltParameters
             AuthAltTypes AuthInfo AuthType CommitDelay CommunicationParameters DbdAddr DbdBackupHost
             DbdHost DbdPort DebugFlags DebugLevel DebugLevelSyslog DisableArchiveCommands HashPlugin
             LogFile LogTimeFormat MaxPurgeLimit MaxQueryTimeRange MessageTimeout Parameters PidFile
             PluginDir SlurmUser StorageBackupHost StorageHost StorageLoc StorageParameters StoragePass
             StoragePort StorageType StorageUser TCPTimeout TLSParameters TLSType TrackSlurmctldDown
             PrivateData=all|cloud|nodes|partitions",
        ),
        met("DisableCoordDBD=NO|FALSE|0 TrackWCKey=NO|FALSE|0"),
    ],
};

/// Such a line is not parsed, so that no error can quote a part of it.
pub fn holds_password(line: &[u8]) -> bool {
    without_prefix(String::from_utf8_lossy(line).trim_start(), "StoragePass").is_some()
}
