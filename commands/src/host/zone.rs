//! The time zone in which a command prints times, and reads schedules.

use std::path::Path;
use std::{env, fs};

use jiff::tz::TimeZone;
use muster_proto::v1::UtcOffset;
use muster_slurm::recurrence::{MOST_OFFSETS, utc_offsets};

/// The zone that `TZ` names, or else the host's. [`TimeZone::system`] lists the whole database of
/// zones first, which would take a fifth of a short command's time.
pub fn local() -> TimeZone {
    let of_host = env::var_os("TZ").is_none().then(|| linked("/etc/localtime".as_ref()));
    of_host.flatten().unwrap_or_else(TimeZone::system)
}

/// The zone's present offset from UTC, and its coming changes.
pub(crate) fn offsets() -> Vec<UtcOffset> {
    utc_offsets(&local(), muster_client::now()).take(MOST_OFFSETS).collect()
}

/// Reads a zone through a link into the database, whose target gives the zone's name.
fn linked(link: &Path) -> Option<TimeZone> {
    let target = fs::read_link(link).ok()?;
    let (_, name) = target.to_str()?.rsplit_once("zoneinfo/")?;
    TimeZone::tzif(name, &fs::read(link).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_gives_a_zone_its_name_and_a_copy_is_left_to_the_database() {
        let folder = tempfile::tempdir().unwrap();
        let [database, link] = ["zoneinfo", "localtime"].map(|name| folder.path().join(name));
        // A TZif file of version 1, with one type of local time: an hour ahead, and called X.
        let counts = [0_u32, 0, 0, 0, 1, 2].map(u32::to_be_bytes).concat();
        let file = [&b"TZif"[..], &[0; 16], &counts, &3600_u32.to_be_bytes(), b"\0\0X\0"].concat();
        fs::create_dir(&database).unwrap();
        fs::write(database.join("Ahead"), file).unwrap();
        symlink("zoneinfo/Ahead", &link).unwrap();

        let zone = linked(&link).unwrap();
        assert_eq!(zone.iana_name(), Some("Ahead"));
        assert_eq!(zone.to_offset(jiff::Timestamp::UNIX_EPOCH).seconds(), 3600);
        assert!(linked(&database.join("Ahead")).is_none());
    }
}
