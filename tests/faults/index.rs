//! The history index on a disk that keeps filling.

use std::io::{self, ErrorKind};

use fastrand::Rng;
use muster_chaos::real::FillableDisk;
use muster_controller::replica::{HistoryStore, RedbHistoryStore};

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
        store.write((0..rows).map(row).collect()).map(|()| row(0).0)
    };
    let mut written = Vec::new();
    let mut refused = 0;
    for _ in 0..40 {
        written.push(write().unwrap());
        disk.fill().unwrap();
        for _ in 0..4 {
            match write() {
                Ok(key) => written.push(key),
                Err(error) if error.kind() == ErrorKind::StorageFull => refused += 1,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(store.get(&written[0]).unwrap().is_some());
        disk.make_room().unwrap();
    }
    assert!(refused > 0);
    assert!(written.iter().all(|key| store.get(key).unwrap().is_some()));
}
