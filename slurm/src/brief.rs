//! The part of a job's specification that a brief answer has.

use muster_proto::v1::JobSpec;

/// Keeps what the usual columns of `squeue` show.
pub fn brief(spec: &JobSpec) -> JobSpec {
    JobSpec {
        name: spec.name.clone(),
        partitions: spec.partitions.clone(),
        account: spec.account.clone(),
        qos: spec.qos.clone(),
        time_limit_minutes: spec.time_limit_minutes,
        begin_ms: spec.begin_ms,
        component: spec.component,
        undone_attempts: spec.undone_attempts,
        undone_part: spec.undone_part,
        ..JobSpec::default()
    }
}
