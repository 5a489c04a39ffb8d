//! Maintains the reserve file, whose space the log uses when the disk is full, and measures the
//! disk's free space and daily growth.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use muster_raft::RESERVE;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::lock::lock;
use crate::platform::DiskSpace;

/// The reserve is enough for about 100,000 jobs to end. On a small disk it is a sixteenth of the
/// disk.
const RESERVE_BYTES: u64 = 64 << 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The daily growth is measured at one check in this many.
const LOOKS_PER_SURVEY: u64 = 120;
const WEEK: Duration = Duration::from_hours(7 * 24);
/// A log that is younger than this is taken to have grown over this span.
const SHORTEST_SPAN: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);

pub struct DiskReserve {
    data: PathBuf,
    space: Mutex<DiskSpace>,
    daily_bytes: Mutex<u64>,
}

impl DiskReserve {
    pub fn new(data: &Path) -> Arc<Self> {
        let space = Mutex::new(top_up(data).unwrap_or_default());
        Arc::new(Self { data: data.to_owned(), space, daily_bytes: Mutex::default() })
    }

    pub fn space(&self) -> DiskSpace {
        *lock(&self.space)
    }

    pub fn daily_bytes(&self) -> u64 {
        *lock(&self.daily_bytes)
    }

    pub async fn keep(self: Arc<Self>) {
        for looks in 0.. {
            let own = self.clone();
            let look = move || {
                let space = top_up(&own.data).unwrap_or_default();
                *lock(&own.space) = space;
                if looks % LOOKS_PER_SURVEY == 0 {
                    let daily = daily_bytes(&own.data).unwrap_or(0);
                    *lock(&own.daily_bytes) = daily;
                }
            };
            let _ = spawn_blocking(look).await;
            sleep(LOOK_INTERVAL).await;
        }
    }
}

/// Refills the reserve, and returns the space that is left. The disk counts as full unless it has
/// room to refill the reserve, and a quarter of the reserve more.
fn top_up(data: &Path) -> io::Result<DiskSpace> {
    let disk = statvfs(data)?;
    let path = data.join(RESERVE);
    let whole = RESERVE_BYTES.min(disk.blocks() * disk.fragment_size() / 16);
    let short = whole.saturating_sub(fs::metadata(&path).map_or(0, |file| file.len()));
    let free = (disk.blocks_available() * disk.fragment_size()).checked_sub(short + whole / 4);
    let fill = || {
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        io::Result::Ok(fallocate(file, FallocateFlags::empty(), 0, whole as libc::off_t)?)
    };
    // A quota shows only in this error. If the file system cannot allocate space ahead, the space
    // is just left free.
    let is_refused = |error: io::Error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    let free = free.filter(|_| short == 0 || !fill().is_err_and(is_refused));
    Ok(DiskSpace { free_bytes: Some(free.unwrap_or(0)), is_on_reserve: free.is_none() })
}

/// Estimates the data folder's daily growth. The whole folder is taken to grow as the last week's
/// segments and packs have.
fn daily_bytes(data: &Path) -> io::Result<u64> {
    let age = |time: SystemTime| time.elapsed().unwrap_or_default();
    let mut all = 0;
    let mut recent = 0;
    let mut span = SHORTEST_SPAN;
    for entry in fs::read_dir(data.join("log"))? {
        let (path, segment) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        let pack = data.join("attachments").join(path.file_name().unwrap_or_default());
        let bytes = used(&path) + used(&pack.with_extension("pack"));
        all += bytes;
        if age(segment.modified()?) < WEEK {
            recent += bytes;
            span = span.max(segment.created().map_or(WEEK, age));
        }
    }
    let share = recent as f64 / all.max(1) as f64;
    let grown = share * (all + used(&data.join(super::DERIVED))) as f64;
    Ok((grown * DAY.div_duration_f64(span)) as u64)
}

/// Returns the bytes that a file, or everything in a folder, takes on the disk.
fn used(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| used(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}
