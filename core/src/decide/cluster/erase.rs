//! Decides erasures. An attachment is erased by name, and so from every job that had the same
//! bytes. An attachment of a live job is kept, and so is the address of a mail that waits.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::erase::Whose;
use muster_proto::v1::erased::Cause;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Erase, Erased, Erasure, Refusal, User, reply};
use muster_slurm::limits::{NAME_BYTES, NAMES_PER_ERASURE};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{AttachmentName, JobId, Time};

use crate::decide::select::CommandContext;
use crate::decide::{Decision, sizes};
use crate::policy::retention::AttachmentRetention;
use crate::state::State;

const JOBS_NAMED: usize = 10;

pub(in crate::decide) fn erase(
    CommandContext { state, past, .. }: CommandContext,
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
            Erased { owner: Some((*job.owner).clone()), job: Some(id), ..Erased::default() }
        }
    };
    let kept = in_use(state, |name| past.secrets.contains(name));
    // The text of a crontab whose jobs have all been cancelled may go.
    let kept = BTreeMap::from_iter(kept.into_iter().filter_map(|(name, job)| Some((name, job?))));
    let mailed = state.outbox().addresses().filter(|(name, _)| past.secrets.contains(name));
    let kept = BTreeMap::from_iter(mailed.chain(kept));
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

/// Erases those of `names` that no live job has. The caller found them under the rule
/// `found_under`, last used by `cutoff`. Nothing is erased if the rule has changed since, or if the
/// cutoff is too recent by the log's clock.
pub fn expire(
    state: &State,
    names: &BTreeSet<AttachmentName>,
    found_under: AttachmentRetention,
    cutoff: Time,
) -> Vec<Kind> {
    if AttachmentRetention::of(state) != Some(found_under)
        || state.now() < cutoff + found_under.age()
    {
        return Vec::new();
    }
    let cause = match found_under {
        AttachmentRetention::Given(_) => Cause::ScriptRetention,
        AttachmentRetention::MinJobAge(..) => Cause::MinJobAge,
    };
    let kept = in_use(state, |name| names.contains(name));
    let mailed = BTreeMap::from_iter(state.outbox().addresses());
    let free = names.iter().filter(|name| !kept.contains_key(name) && !mailed.contains_key(name));
    let attachments = free.map(|name| (*name).into()).collect();
    let erased = Erased { attachments, cause: cause.into(), ..Erased::default() };
    Vec::from_iter((!erased.attachments.is_empty()).then_some(Kind::Erased(erased)))
}

/// The attachments that are `wanted` and that a live job or a crontab has, each with one job that
/// needs it, if there is any.
pub fn in_use(
    state: &State,
    wanted: impl Fn(&AttachmentName) -> bool,
) -> BTreeMap<AttachmentName, Option<JobId>> {
    let crontabs =
        state.crontabs().map(|it| (it.text, it.jobs().find(|id| state.job(*id).is_some())));
    let held =
        state.jobs(..).flat_map(|job| job.secrets().map(|name| (name, Some(job.submitted_id()))));
    crontabs.chain(held).filter(|(name, _)| wanted(name)).collect()
}
