//! Logs that real clusters wrote, one for each format. None may ever stop being readable.

use muster_chaos::check::log::audit;
use muster_chaos::planted::source;
use muster_core::state::{FORMAT_VERSION, State};
use muster_proto::v1::{Batch, JobState};
use muster_raft::Reader;
use prost::Message;

#[test]
fn no_new_field_makes_an_old_log_unreadable() {
    use JobState::{Cancelled, Completed, Failed, NodeFail, Pending};
    for format in 1..=FORMAT_VERSION {
        let entries =
            || Reader::folder(source().join(format!("tests/logs/format-{format}"))).unwrap();
        let (mut state, mut ended) = (State::default(), Vec::new());
        for entry in entries().map(Result::unwrap) {
            let batch = entry.body.map(|body| Batch::decode(body).unwrap());
            ended.extend(
                batch
                    .into_iter()
                    .flat_map(|batch| state.apply(&batch, entry.position.term).unwrap()),
            );
        }
        let ended: Vec<_> = ended.iter().map(|job| job.state()).collect();
        assert_eq!(ended[..5], [Completed, Failed, Completed, NodeFail, Cancelled]);
        assert_eq!(Vec::from_iter(state.jobs(..).map(|job| job.state())), [Pending]);
        assert_eq!(audit(entries()).unwrap().jobs[&2].exit_code(), Some(3));
    }
}
