//! Reads the sealed segments of a running member from first to last, a little at a time. It writes
//! each one's manifest, and stops the member if it finds damage or a bad sector.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::time::sleep;

use super::LiveStore;
use super::files::Result;
use super::manifest::Manifest;
use super::recovery::Recovery;
use crate::runtime::lend;
use crate::{Error, Runtime, timing};

/// How much is read between two pauses.
const STRETCH_BYTES: u64 = 1 << 20;

impl LiveStore {
    /// Runs until the member stops.
    pub async fn check_sealed_segments<R: Runtime>(self: Arc<Self>) {
        let check_for_ever = async {
            loop {
                let Err(error) = self.follow_seals::<R>().await;
                if matches!(&error, Error::Store(error) if error.is_unreadable()) {
                    return self.stop(error);
                }
                tracing::warn!("the check of the log's older segments begins again: {error}");
                sleep(timing::CHECK_RETRY).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.stopped() => {}
            () = check_for_ever => {}
        }
    }

    async fn follow_seals<R: Runtime>(&self) -> std::result::Result<Infallible, Error> {
        self.until_sealed(1).await;
        let disk = self.disk();
        let opened = R::blocking(|| Recovery::new(disk)).await.map_err(Error::internal)?;
        let mut recovery = opened.map_err(|error| self.failed(error))?;
        loop {
            self.until_sealed(recovery.scan.next_segment()).await;
            let checked;
            (recovery, checked) = lend::<R, _, _>(recovery, check_stretch).await?;
            checked.map_err(|error| self.failed(error))?;
            sleep(timing::CHECK_PAUSE).await;
        }
    }

    async fn until_sealed(&self, number: u64) {
        let is_sealed = || self.state().marks.last.is_some_and(|last| last.segment > number);
        self.progress.until(|_| is_sealed()).await;
    }
}

fn check_stretch(recovery: &mut Recovery) -> Result<()> {
    let disk = recovery.scan.disk.clone();
    let number = recovery.scan.next_segment();
    // A manifest that cannot be written or emptied only changes what the next start reads.
    read_stretch(recovery).inspect_err(|_| _ = Manifest::discard(&*disk, number))?;
    if recovery.scan.sealed {
        let _ = recovery.manifest().save(&*disk, number);
    }
    Ok(())
}

/// Reads frames of a segment that is known to be sealed, up to its seal at most.
fn read_stretch(recovery: &mut Recovery) -> Result<()> {
    let end = STRETCH_BYTES + if recovery.scan.sealed { 0 } else { recovery.scan.offset };
    loop {
        let has_read = recovery.read_frame()?;
        let scan = &recovery.scan;
        if !has_read {
            return Err(scan.broken_off());
        } else if scan.sealed || scan.offset >= end {
            return Ok(());
        }
    }
}
