//! The production parts: real files, real threads, and gRPC on loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures_util::future::select_all;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};

use super::{RecordingMachine, attachment, member, record};
use crate::*;

fn network() -> Grpc {
    Grpc::new(|member| {
        Endpoint::from_shared(format!("http://{}", member.address)).map(|end| end.connect_lazy())
    })
}

/// Proposes to the leader, and retries if need be, because the lead may move on a busy machine.
async fn commit(logs: &mut [Log], record: Record) -> Position {
    loop {
        for log in &*logs {
            if let Ok(position) = log.propose(record.clone()).await.await {
                return position;
            }
        }
        select_all(logs.iter_mut().map(|log| Box::pin(log.changed()))).await;
    }
}

fn files_in(folder: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_record_above_grpcs_default_limit_crosses_the_wire() {
    let root = tempfile::tempdir().unwrap();
    let sockets = [1, 2].map(|id| {
        (id, TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true)))
    });
    let founders = sockets.each_ref().map(|(id, socket)| Member {
        address: socket.local_addr().unwrap().to_string(),
        ..member(*id)
    });
    let mut logs = Vec::new();
    for ((_, socket), me) in sockets.into_iter().zip(founders.clone()) {
        let disk = LocalDisk::new(root.path().join(&me.name));
        Store::create(disk.clone(), me, Some(founders.to_vec())).unwrap();
        let log: Log =
            Log::start(Store::open(disk).unwrap(), network(), RecordingMachine::default())
                .await
                .unwrap();
        tokio::spawn(Server::builder().serve_with_incoming(service(log.clone()), socket));
        logs.push(log);
    }

    let large = Attachment { name: [7; 32], bytes: vec![9; 5 << 20].into() };
    let position =
        commit(&mut logs, Record { body: "a".into(), attachments: vec![large.clone()] }).await;
    for log in &logs {
        // With two members, a commit needs both.
        assert!(log.attachment(position.index, &large.name).unwrap().unwrap() == large.bytes);
        log.shutdown().await;
    }
}

#[tokio::test]
async fn a_directory_is_private_and_locked_and_its_log_can_be_read_from_a_copy_without_secrets() {
    let root = tempfile::tempdir().unwrap();
    let home = root.path().join("ctl1");
    let copy = root.path().join("audit");
    let disk = LocalDisk::new(&home);
    let recorded = RecordingMachine::default();
    assert!(matches!(Store::open(disk.clone()), Err(StoreError::Empty { .. })));
    assert!(!home.exists());
    Store::create(disk.clone(), member(1), Some(vec![member(1)])).unwrap();
    let store = Store::open(disk.clone()).unwrap().with_segment_bytes(300);
    let mut logs = [Log::start(store, network(), recorded.clone()).await.unwrap()];
    assert!(matches!(Store::open(disk.clone()), Err(StoreError::InUse { .. })));
    let mut last = Position::default();
    for text in ["a", "b", "c", "d"] {
        last = commit(&mut logs, record(text)).await;
    }
    logs[0].shutdown().await;

    for path in [
        vec![home.clone()],
        files_in(&home),
        files_in(&home.join("log")),
        files_in(&home.join("attachments")),
    ]
    .concat()
    {
        let mode = path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
    fs::create_dir(&copy).unwrap();
    for segment in files_in(&home.join("log")) {
        assert!(!fs::read(&segment).unwrap().windows(6).any(|bytes| bytes == b"secret"));
        fs::copy(&segment, copy.join(segment.file_name().unwrap())).unwrap();
    }
    assert_eq!(
        LogReader::folder(copy).unwrap().collect::<Result<Vec<_>, _>>().unwrap(),
        recorded.entries()
    );

    let log: Log = Log::start(Store::open(disk).unwrap(), network(), RecordingMachine::default())
        .await
        .unwrap();
    assert_eq!(log.status().applied, last.index);
    assert_eq!(
        log.attachment(last.index, &attachment("d").name).unwrap().unwrap(),
        attachment("d").bytes
    );
    log.shutdown().await;
}
