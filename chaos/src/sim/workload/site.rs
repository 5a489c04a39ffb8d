//! Generates the commands that admit and revoke hosts, raise the format, import history, switch nodes
//! and set crontabs.

use muster_core::facts::FORMAT_VERSION;
use muster_proto::v1::{
    AttemptId, Balance, Balances, CronEntry, Crontab, Import, ImportedJob, Invite, JobSpec,
    JobState, Reuse, SetCrontab, SwitchNodes, job_spec,
};

use super::WorkloadInputs;
use crate::sim::pick;
use crate::sim::site::user;

/// Hosts that are invited and revoked, and never join.
const SPARES: [&str; 3] = ["spare1", "spare[1-2]", "spare3"];
const TOKEN_IDS: u8 = 2;

pub fn invite(draw: &mut WorkloadInputs) -> Invite {
    draw.mostly_as_root();
    // Tokens share a few ids, so that a revocation often finds one.
    let id = [draw.rng.u8(..TOKEN_IDS); 6];
    let proof = id.into_iter().chain(std::iter::repeat_with(|| draw.rng.u8(..))).take(32).collect();
    let hosts = pick(&mut draw.rng, &SPARES).into();
    let reuse = draw.one_in(3).then(|| Reuse { networks: vec!["10.0.0.0/8".into()] });
    let role = if reuse.is_some() { 0 } else { draw.rng.i32(0..3) };
    Invite { proof, role, hosts, lifetime_s: draw.rng.u64(..30), reuse }
}

pub fn revoke_invitation(draw: &mut WorkloadInputs) -> String {
    draw.mostly_as_root();
    format!("{:02x}", draw.rng.u8(..TOKEN_IDS)).repeat(6)
}

pub fn revoke(draw: &mut WorkloadInputs) -> String {
    draw.mostly_as_root();
    pick(&mut draw.rng, &SPARES).into()
}

pub fn raise_format(draw: &mut WorkloadInputs) -> u32 {
    draw.mostly_as_root();
    FORMAT_VERSION + draw.rng.u32(..2)
}

/// Jobs are sent only to be checked, since the audit expects every job id to have been submitted.
pub fn import(draw: &mut WorkloadInputs) -> Import {
    draw.mostly_as_root();
    if draw.rng.bool() {
        let seconds = [("billing".into(), draw.rng.u64(..1000))].into();
        let balance = Balance { account: "root".into(), seconds, ..Balance::default() };
        let balances = Balances { taken_ms: draw.rng.i64(0..1000), balances: vec![balance] };
        return Import { balances: Some(balances), ..Import::default() };
    }
    let job = ImportedJob {
        attempt: Some(AttemptId { job: draw.job(), attempt: 0 }),
        owner: Some(user(draw.uid)),
        spec: Some(JobSpec::default()),
        state: JobState::Cancelled.into(),
        ..ImportedJob::default()
    };
    Import { jobs: vec![job], only_check: true, ..Import::default() }
}

/// Only the nodes that users can do without are powered down.
pub fn switch_nodes(draw: &mut WorkloadInputs) -> SwitchNodes {
    draw.mostly_as_root();
    let nodes = pick(&mut draw.rng, &["n2", "n3", "n[2-3]"]).into();
    SwitchNodes {
        nodes,
        change: draw.rng.i32(1..8),
        reason: String::new(),
        next_state: draw.rng.i32(0..3),
    }
}

pub fn set_crontab(draw: &mut WorkloadInputs) -> SetCrontab {
    let job = draw.own_job(|kind| kind == job_spec::Kind::Batch);
    let entries =
        vec![CronEntry { job, schedule: "* * * * *".into(), first_line: 1, last_line: 1 }];
    let text = format!("# of {}\n* * * * * true\n", draw.uid).into();
    SetCrontab { crontab: Some(Crontab { entries, offsets: Vec::new() }), text }
}
