//! openraft's own checks of a store.
//!
//! Left out are those that purge, make snapshots or leave holes in the log. This store does none of
//! that.

use openraft::StorageError;
use openraft::storage::RaftLogStorageExt;
use openraft::testing::log::{StoreBuilder, Suite};

use super::super::{CommitAcknowledger, LiveStore, OpenraftStorage};
use crate::entry::{Entry, EntryContent, log_id};
use crate::runtime::OpenraftTypes;
use crate::tests::member;
use crate::{MemoryDisk, ProductionRuntime, Store};

type Config = OpenraftTypes<ProductionRuntime>;
type Parts = ((), OpenraftStorage<ProductionRuntime>, CommitAcknowledger<ProductionRuntime>);
type Checks = Suite<
    Config,
    OpenraftStorage<ProductionRuntime>,
    CommitAcknowledger<ProductionRuntime>,
    Start,
    (),
>;

enum Start {
    Empty,
    /// For the checks that number their entries from 1.
    WithEntryZero,
}

impl StoreBuilder<Config, OpenraftStorage<ProductionRuntime>, CommitAcknowledger<ProductionRuntime>>
    for Start
{
    async fn build(&self) -> Result<Parts, StorageError<Config>> {
        let disk = MemoryDisk::new(0);
        Store::create(disk.clone(), member(0), None).unwrap();
        let store = LiveStore::start::<ProductionRuntime>(Store::open(disk).unwrap());
        let mut storage = OpenraftStorage::new(store.clone());
        if let Self::WithEntryZero = self {
            storage
                .blocking_append([Entry { log_id: log_id(0, 0), payload: EntryContent::default() }])
                .await?;
        }
        Ok(((), storage, CommitAcknowledger::new(&store)))
    }
}

macro_rules! checks {
    ($start:ident: $($check:ident)*) => {$(
        #[tokio::test]
        async fn $check() {
            let ((), storage, acknowledger) = Start::$start.build().await.unwrap();
            Checks::$check(storage, acknowledger).await.unwrap();
        }
    )*};
}

checks! {
    Empty:
    last_membership_in_log_initial
    get_membership_initial
    get_membership_from_empty_log_and_sm
    get_initial_state_without_init
    get_initial_state_with_state
    get_initial_state_last_log_gt_sm
    save_vote
    get_log_entries
    limited_get_log_entries
    leader_bounded_stream
    entries_stream
    log_reader_reads_new_entries
    initial_logs
    last_applied_state
    delete_logs_after_11
    delete_logs_after_5
    delete_logs_after_0
    delete_logs_after_none
    apply_single
    apply_multiple
}

checks! {
    WithEntryZero:
    get_membership_from_log_and_empty_sm
    get_membership_from_log_gt_sm_last_applied_1
    get_membership_from_log_gt_sm_last_applied_2
    get_membership_from_log_le_sm_last_applied
    last_membership_in_log
    last_membership_in_log_multi_step
}
