//! Erasure. An attachment goes by its name, and so from every job that had the same bytes, unless a
//! live job has it.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::erase::Whose;
use muster_proto::v1::erased::Cause;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Erase, Erased, Erasure, Refusal, User, reply};
use muster_slurm::limits::{NAME_BYTES, NAMES_PER_ERASURE};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{AttachmentName, JobId, Time};

use super::select::Asking;
use super::{Decision, sizes};
use crate::audit::Retention;
use crate::state::State;

const JOBS_NAMED: usize = 10;

pub(super) fn erase(
    Asking { state, past, .. }: Asking,
    request: Erase,
) -> Result<Decision, Refusal> {
    let whose = match request.whose.ok_or_else(|| refuse(Code::Malformed))? {
        Whose::User(user) => {
            sizes::check(&[("the user's name", user.name.len(), NAME_BYTES)])?;
            let owner = User { uid: user.uid, name: user.name, ..User::default() };
            Erased { owner: Some(owner), ..Erased::default() }
        }
        Whose::Environments(_) => {
            Erased { cause: Cause::AllEnvironments.into(), ..Erased::default() }
        }
        Whose::Job(id)
            if state.job(JobId(id)).is_some()
                || state.array(JobId(id)).is_some_and(|it| !it.is_over()) =>
        {
            return Err(refuse(Code::NotEnded));
        }
        Whose::Job(id) => {
            let job = past.jobs.get(&JobId(id)).ok_or_else(|| refuse(Code::InvalidJobId))?;
            Erased { owner: Some(job.owner.clone()), job: Some(id), ..Erased::default() }
        }
    };
    let kept = in_use(state, |name| past.secrets.contains(name));
    let free = past.secrets.iter().filter(|name| !kept.contains_key(name));
    let attachments = Vec::from_iter(free.take(NAMES_PER_ERASURE).map(|name| (*name).into()));
    let erasure = Erasure {
        erased: attachments.len() as u32,
        kept_for: BTreeSet::from_iter(kept.values().map(|id| id.0))
            .into_iter()
            .take(JOBS_NAMED)
            .collect(),
        more: past.secrets.len() > NAMES_PER_ERASURE && !attachments.is_empty(),
    };
    let erased = Erased { attachments, ..whose };
    Ok(Decision {
        events: Vec::from_iter((erasure.erased > 0).then_some(Kind::Erased(erased))),
        result: reply::Result::Erasure(erasure),
    })
}

/// Erases those of these attachments that no live job has. They were last used by `cutoff`, and were
/// found under `found_under`; if that no longer holds, or the clock was wrong, nothing is erased.
pub fn expire(
    state: &State,
    names: &BTreeSet<AttachmentName>,
    found_under: Retention,
    cutoff: Time,
) -> Vec<Kind> {
    if Retention::of(state) != Some(found_under) || state.now() < cutoff + found_under.age() {
        return Vec::new();
    }
    let cause = match found_under {
        Retention::Given(_) => Cause::ScriptRetention,
        Retention::MinJobAge(..) => Cause::MinJobAge,
    };
    let kept = in_use(state, |name| names.contains(name));
    let free = names.iter().filter(|name| !kept.contains_key(name));
    let attachments = free.map(|name| (*name).into()).collect();
    let erased = Erased { attachments, cause: cause.into(), ..Erased::default() };
    Vec::from_iter((!erased.attachments.is_empty()).then_some(Kind::Erased(erased)))
}

/// The attachments that are `wanted` and that a live job has, each with one such job.
pub fn in_use(
    state: &State,
    wanted: impl Fn(&AttachmentName) -> bool,
) -> BTreeMap<AttachmentName, JobId> {
    let held = state.jobs(..).flat_map(|job| job.secrets().map(|name| (name, job.family())));
    held.filter(|(name, _)| wanted(name)).collect()
}
