//! The history index on a disk that keeps filling.

use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use muster_chaos::real::FillableDisk;
use muster_controller::replica::{HistoryStore, RedbHistoryStore};

/// The one failure that does not stop a controller.
const FULL: ErrorKind = ErrorKind::StorageFull;

crate::tests! {
    That(crate::is_sandboxed): the_index_fails_only_while_its_disk_is_full_and_loses_no_row,
}

fn the_index_fails_only_while_its_disk_is_full_and_loses_no_row() {
    let folder = crate::SANDBOX.get().unwrap().folder("index");
    std::fs::create_dir(&folder).unwrap();
    let disk = FillableDisk::under(folder.clone()).unwrap();
    let mut rng = Rng::with_seed(1);
    let store = RedbHistoryStore::open_checked(&folder.join("derived"), |it| it).unwrap();
    let mut write = || -> io::Result<Vec<u8>> {
        let key = rng.u64(..);
        let rows = rng.u64(1..400);
        let row = |it: u64| ((key ^ it).to_be_bytes().to_vec(), vec![7; 300]);
        store.write((1..rows).map(row).collect(), &|_| row(0)).map(|()| row(0).0)
    };
    let mut written = Vec::new();
    let mut refused = 0;
    let is_writing = AtomicBool::new(true);
    let read_meanwhile = || {
        while is_writing.load(Relaxed) {
            let read = store.scan(&[], &mut |_, _| Ok(ControlFlow::Continue(())));
            assert_eq!(read.map_or_else(|it| it.kind(), |()| FULL), FULL);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(read_meanwhile);
        let writer = scope.spawn(|| {
            for _ in 0..40 {
                written.push(write().unwrap());
                disk.fill().unwrap();
                for _ in 0..4 {
                    match write() {
                        Ok(key) => written.push(key),
                        Err(error) if error.kind() == FULL => refused += 1,
                        Err(error) => panic!("{error}"),
                    }
                }
                assert!(store.get(&written[0]).unwrap().is_some());
                disk.make_room().unwrap();
            }
        });
        let wrote = writer.join();
        is_writing.store(false, Relaxed);
        wrote.unwrap();
    });
    assert!(refused > 0);
    assert!(written.iter().all(|key| store.get(key).unwrap().is_some()));
}
