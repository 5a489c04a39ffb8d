//! The one table of event kinds: what each is called, whom it concerns, who may see it, and what must follow it.
//!
//! Code outside the fold reads this table and does not match on kinds, so a new kind is decided on here alone.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    self, AttemptId, Dependency, Erased, JobSpec, JobStarted, JobSubmitted, JobSuspended, Outage,
    OwnerKeyMade, Reservation, UnitId, User,
};
use muster_slurm::units::{Attempt, JobId, Unit};

/// What the rest of Muster must know of one event.
pub struct EventTraits<'a> {
    /// As in `event.proto`.
    pub name: &'static str,
    pub subject: EventSubject<'a>,
    pub audience: EventAudience<'a>,
    /// Whether it may change what can start, or when.
    pub bears_on_schedule: bool,
    /// Whether it may change what `sreport` counts as the cluster's size, as down or as reserved.
    pub changes_capacity: bool,
    /// Whether it adds an ended attempt to the history.
    pub ends_attempt: bool,
    pub orders: OrderScope<'a>,
    pub leader_effect: Option<LeaderEffect<'a>>,
    pub attachments: Option<AttachmentUse<'a>>,
    pub replay_rule: Option<ReplayRule<'a>>,
}

/// What an event is about.
#[derive(Clone, Copy)]
pub enum EventSubject<'a> {
    Cluster,
    Job(u64),
    /// An attempt as a whole, with its nodes.
    Run(Option<AttemptId>),
    Unit(Option<UnitId>),
    Share(Option<UnitId>, &'a str),
    /// A job that may have ended long ago, so only the event's own fields describe it.
    Named(Option<u64>, Option<&'a User>),
}

/// Who may see an event, besides auditors and the user whose request caused it.
pub enum EventAudience<'a> {
    Everyone,
    Nobody,
    /// Those who may see the job that it is about.
    Job,
    Owner(Option<&'a User>),
    /// Those from whom `PrivateData=events` does not hide it.
    NodeWatchers,
    /// Those who may see this reservation.
    Reservation(&'a Reservation),
    AllReservations,
    AllAssociations,
}

/// The units whose nodes may need new orders after an event.
pub enum OrderScope<'a> {
    Nothing,
    /// Every unit on each of these nodes, and the nodes themselves.
    Nodes(&'a [String]),
    /// The job's present attempt, with its steps.
    Job(JobId),
    /// A step, or an attempt with its steps.
    Unit(Unit),
}

/// What the leader must do to the state that it keeps outside the log.
pub enum LeaderEffect<'a> {
    Reconfigure,
    /// Drain the node if it no longer matches its configuration.
    CheckNode(&'a str),
    ResetPriorities,
    CloseHost(&'a str),
}

/// How an event bears on the secrets that are kept beside the log.
pub enum AttachmentUse<'a> {
    /// It names the script, environment and command line that came with its request.
    Payload(Option<&'a v1::PayloadNames>),
    OwnerKey(&'a OwnerKeyMade),
    Erasure(&'a Erased),
}

/// What `muster log verify` requires before an event, beyond what the fold does.
pub enum ReplayRule<'a> {
    CallerOwns(&'a JobSubmitted),
    LaterFormat(u32),
    LaterEpoch(u64),
    FitsOnStart(&'a JobStarted),
    FitsOnResume(&'a JobSuspended),
}

impl<'a> EventTraits<'a> {
    pub fn of(event: &'a Kind) -> Self {
        let job_of = |attempt: Option<AttemptId>| attempt.unwrap_or_default().job;
        match event {
            Kind::Founded(_) => Self::of_cluster("founded", EventAudience::Everyone),
            Kind::Forked(it) => Self::of_cluster("forked", EventAudience::Everyone)
                .requires(ReplayRule::LaterEpoch(it.epoch)),
            Kind::FormatRaised(format) => {
                Self::of_cluster("format_raised", EventAudience::Everyone)
                    .requires(ReplayRule::LaterFormat(*format))
                    .leader(LeaderEffect::Reconfigure)
            }
            Kind::Configured(_) => Self::of_cluster("configured", EventAudience::Everyone)
                .changes_capacity()
                .leader(LeaderEffect::Reconfigure),
            Kind::PartitionUpdated(_) => {
                Self::of_cluster("partition_updated", EventAudience::Everyone)
                    .changes_capacity()
                    .leader(LeaderEffect::ResetPriorities)
            }
            Kind::UsageDecayed(it) if !it.fair_shares.is_empty() => {
                Self::of_cluster("usage_decayed", EventAudience::Nobody)
            }
            Kind::UsageDecayed(_) => Self::of_cluster("usage_decayed", EventAudience::Everyone),
            Kind::JobIdsTaken(_) => {
                Self::of_cluster("job_ids_taken", EventAudience::Everyone).leaves_schedule()
            }
            Kind::HostsInvited(_) => {
                Self::of_cluster("hosts_invited", EventAudience::Nobody).leaves_schedule()
            }
            Kind::InvitationRevoked(_) => {
                Self::of_cluster("invitation_revoked", EventAudience::Nobody).leaves_schedule()
            }
            Kind::HostJoined(_) => Self::of_cluster("host_joined", EventAudience::Nobody),
            Kind::HostRevoked(it) => Self::of_cluster("host_revoked", EventAudience::Nobody)
                .leader(LeaderEffect::CloseHost(&it.host)),
            Kind::UsageImported(_) => Self::of_cluster("usage_imported", EventAudience::Nobody),
            Kind::PeriodClosed(_) => {
                Self::of_cluster("period_closed", EventAudience::Everyone).leaves_schedule()
            }
            Kind::OwnerKeyMade(it) => Self::of_cluster("owner_key_made", EventAudience::Nobody)
                .leaves_schedule()
                .attachments(AttachmentUse::OwnerKey(it)),
            Kind::MailHandled(_) => {
                Self::of_cluster("mail_handled", EventAudience::Nobody).leaves_schedule()
            }
            Kind::NodeRegistered(it) => {
                Self::of_cluster("node_registered", EventAudience::NodeWatchers)
                    .leader(LeaderEffect::CheckNode(&it.node))
            }
            Kind::NodeChanged(it) => Self::of_cluster("node_changed", EventAudience::NodeWatchers)
                .changes_capacity()
                .orders(OrderScope::Nodes(std::slice::from_ref(&it.node)))
                .leader(LeaderEffect::CheckNode(&it.node)),
            Kind::GpuError(it) => match it.attempt {
                Some(attempt) => Self::of_job("gpu_error", EventSubject::Job(attempt.job)),
                None => Self::of_cluster("gpu_error", EventAudience::NodeWatchers),
            }
            .leaves_schedule(),
            Kind::SuspectsChanged(_) => {
                Self::of_cluster("suspects_changed", EventAudience::NodeWatchers)
            }
            Kind::NodeRemarked(_) => {
                Self::of_cluster("node_remarked", EventAudience::NodeWatchers).leaves_schedule()
            }
            Kind::NodesPowered(it) => {
                Self::of_cluster("nodes_powered", EventAudience::NodeWatchers)
                    .changes_capacity()
                    .orders(OrderScope::Nodes(&it.nodes))
            }
            Kind::ProgramDue(it) => match it.attempt {
                Some(attempt) => Self::of_job("program_due", EventSubject::Job(attempt.job)),
                None => Self::of_cluster("program_due", EventAudience::NodeWatchers),
            }
            .leaves_schedule(),
            Kind::ProgramEnded(_) => {
                Self::of_cluster("program_ended", EventAudience::Nobody).leaves_schedule()
            }
            Kind::JobReady(it) => Self::of_job("job_ready", EventSubject::Run(Some(*it)))
                .orders(OrderScope::of_attempt(Some(*it))),
            Kind::CrontabSet(it) => Self::of_payload("crontab_set", None, it.owner.as_ref())
                .leaves_schedule()
                .attachments(AttachmentUse::Payload(it.payload.as_ref())),
            Kind::TokenIssued(_) => {
                Self::of_cluster("token_issued", EventAudience::Nobody).leaves_schedule()
            }
            Kind::JobAccruing(job) => {
                Self::of_job("job_accruing", EventSubject::Job(*job)).leaves_schedule()
            }
            Kind::JobCredited(it) => Self::of_job("job_credited", EventSubject::Run(it.attempt)),
            Kind::JobRemarked(it) => {
                Self::of_job("job_remarked", EventSubject::Job(it.job)).leaves_schedule()
            }
            Kind::Reserved(it) => {
                Self::of_cluster("reserved", EventAudience::Reservation(it)).changes_capacity()
            }
            Kind::Unreserved(_) => {
                Self::of_cluster("unreserved", EventAudience::AllReservations).changes_capacity()
            }
            Kind::DirectoryEdited(_) => {
                Self::of_cluster("directory_edited", EventAudience::AllAssociations)
                    .leader(LeaderEffect::ResetPriorities)
            }
            Kind::JobSubmitted(it) => Self::of_job("job_submitted", EventSubject::Job(it.job))
                .requires(ReplayRule::CallerOwns(it))
                .attachments(AttachmentUse::Payload(it.payload.as_ref())),
            Kind::JobHeld(it) => Self::of_job("job_held", EventSubject::Job(it.job)),
            Kind::JobUpdated(it) => Self::of_job("job_updated", EventSubject::Job(it.job))
                .orders(OrderScope::Job(JobId(it.job))),
            Kind::TasksSplit(it) if it.job == 0 => {
                Self::of_job("tasks_split", EventSubject::Job(it.from))
            }
            Kind::TasksSplit(it) => Self::of_job("tasks_split", EventSubject::Job(it.job)),
            Kind::ArrayThrottled(it) => {
                Self::of_job("array_throttled", EventSubject::Job(it.array))
            }
            Kind::JobRevived(it) => {
                Self::of_job("job_revived", EventSubject::Job(job_of(it.attempt)))
            }
            Kind::Undone(_) => Self::of_cluster("undone", EventAudience::Nobody),
            Kind::JobAgeRestored(it) => Self::of_job("job_age_restored", EventSubject::Job(it.job)),
            Kind::JobStarted(it) => Self::of_job("job_started", EventSubject::Run(it.attempt))
                .requires(ReplayRule::FitsOnStart(it))
                .orders(OrderScope::of_attempt(it.attempt)),
            Kind::JobSuspended(it) => Self::of_job("job_suspended", EventSubject::Run(it.attempt))
                .requires(ReplayRule::FitsOnResume(it))
                .orders(OrderScope::of_attempt(it.attempt)),
            Kind::JobThawed(it) => Self::of_job("job_thawed", EventSubject::Run(it.attempt))
                .orders(OrderScope::of_attempt(it.attempt)),
            Kind::JobShrunk(it) => Self::of_job("job_shrunk", EventSubject::Run(it.attempt))
                .changes_capacity()
                .orders(OrderScope::Nodes(&it.nodes)),
            Kind::JobExpedited(it) => {
                Self::of_job("job_expedited", EventSubject::Job(job_of(it.attempt)))
            }
            Kind::ExpediteLapsed(it) => {
                Self::of_job("expedite_lapsed", EventSubject::Job(job_of(it.attempt)))
            }
            Kind::JobPreempted(it) => Self::of_job("job_preempted", EventSubject::Run(it.attempt)),
            Kind::JobWarned(it) => {
                Self::of_job("job_warned", EventSubject::Run(Some(*it))).leaves_schedule()
            }
            Kind::JobEnded(it) => {
                Self::of_job("job_ended", EventSubject::Run(it.attempt)).ends_attempt()
            }
            Kind::JobImported(it) => {
                Self::of_job("job_imported", EventSubject::Run(it.attempt)).ends_attempt()
            }
            Kind::StepStarted(it) => Self::of_job("step_started", EventSubject::Unit(it.unit))
                .leaves_schedule()
                .orders(OrderScope::of_unit(it.unit))
                .attachments(AttachmentUse::Payload(it.payload.as_ref())),
            Kind::Signalled(it) => Self::of_job("signalled", EventSubject::Unit(it.unit))
                .leaves_schedule()
                .orders(OrderScope::of_unit(it.unit)),
            Kind::Stopping(it) => Self {
                bears_on_schedule: it.unit.is_some_and(|unit| unit.step.is_none()),
                ..Self::of_job("stopping", EventSubject::Unit(it.unit))
                    .orders(OrderScope::of_unit(it.unit))
            },
            Kind::StepEnded(it) => {
                Self::of_job("step_ended", EventSubject::Unit(it.unit)).leaves_schedule()
            }
            Kind::ShareEnded(it) => {
                Self::of_job("share_ended", EventSubject::Share(it.unit, &it.node))
                    .leaves_schedule()
            }
            Kind::MilestonePassed(it) => {
                Self::of_job("milestone_passed", EventSubject::Job(job_of(it.attempt)))
                    .leaves_schedule()
            }
            Kind::MailDue(it) => {
                Self::of_job("mail_due", EventSubject::Job(job_of(it.attempt))).leaves_schedule()
            }
            Kind::RequestRefused(it) => {
                Self::of_job("request_refused", EventSubject::Named(it.job, None)).leaves_schedule()
            }
            Kind::PayloadRead(it) => {
                Self::of_payload("payload_read", Some(it.job), it.owner.as_ref()).leaves_schedule()
            }
            Kind::Erased(it) => Self::of_payload("erased", it.job, it.owner.as_ref())
                .leaves_schedule()
                .attachments(AttachmentUse::Erasure(it)),
        }
    }

    fn of_cluster(name: &'static str, audience: EventAudience<'a>) -> Self {
        Self {
            name,
            subject: EventSubject::Cluster,
            audience,
            bears_on_schedule: true,
            changes_capacity: false,
            ends_attempt: false,
            orders: OrderScope::Nothing,
            leader_effect: None,
            attachments: None,
            replay_rule: None,
        }
    }

    fn of_job(name: &'static str, subject: EventSubject<'a>) -> Self {
        Self { subject, ..Self::of_cluster(name, EventAudience::Job) }
    }

    fn of_payload(name: &'static str, job: Option<u64>, owner: Option<&'a User>) -> Self {
        Self {
            subject: EventSubject::Named(job, owner),
            ..Self::of_cluster(name, EventAudience::Owner(owner))
        }
    }

    fn leaves_schedule(self) -> Self {
        Self { bears_on_schedule: false, ..self }
    }

    fn changes_capacity(self) -> Self {
        Self { changes_capacity: true, ..self }
    }

    fn ends_attempt(self) -> Self {
        Self { ends_attempt: true, ..self }
    }

    fn orders(self, orders: OrderScope<'a>) -> Self {
        Self { orders, ..self }
    }

    fn leader(self, effect: LeaderEffect<'a>) -> Self {
        Self { leader_effect: Some(effect), ..self }
    }

    fn attachments(self, usage: AttachmentUse<'a>) -> Self {
        Self { attachments: Some(usage), ..self }
    }

    fn requires(self, rule: ReplayRule<'a>) -> Self {
        Self { replay_rule: Some(rule), ..self }
    }
}

impl OrderScope<'_> {
    fn of_attempt(attempt: Option<AttemptId>) -> Self {
        attempt.map_or(Self::Nothing, |attempt| Self::Unit(Attempt::from(attempt).into()))
    }

    fn of_unit(unit: Option<UnitId>) -> Self {
        unit.map_or(Self::Nothing, |unit| Self::Unit(unit.into()))
    }
}

/// The part of an event that may name another job, which `PrivateData=jobs` can hide from the reader.
pub enum OtherJobMention<'a> {
    Preemptor(&'a mut u64),
    /// As it was resolved, and the specification that has it as it was typed.
    Dependency(&'a mut Dependency, &'a JobSpec),
    /// A failed launch's reason may name its job.
    Outage(&'a mut Outage),
}

impl<'a> OtherJobMention<'a> {
    pub fn of(event: &'a mut Kind) -> Option<Self> {
        match event {
            Kind::JobPreempted(it) => Some(Self::Preemptor(&mut it.by)),
            Kind::Stopping(it) => Some(Self::Preemptor(&mut it.stop.as_mut()?.by_job)),
            Kind::JobEnded(it) => Some(Self::Preemptor(&mut it.stop.as_mut()?.by_job)),
            Kind::JobSubmitted(it) => {
                Some(Self::Dependency(it.dependency.as_mut()?, it.spec.as_ref()?))
            }
            Kind::JobUpdated(it) => {
                Some(Self::Dependency(it.dependency.as_mut()?, it.spec.as_ref()?))
            }
            Kind::JobRevived(it) => Some(Self::Dependency(
                it.restored.as_mut()?.dependency.as_mut()?,
                it.spec.as_ref()?,
            )),
            Kind::NodeChanged(it) => Some(Self::Outage(it.outage.as_mut()?)),
            Kind::Founded(_)
            | Kind::Forked(_)
            | Kind::FormatRaised(_)
            | Kind::HostsInvited(_)
            | Kind::InvitationRevoked(_)
            | Kind::HostJoined(_)
            | Kind::SuspectsChanged(_)
            | Kind::HostRevoked(_)
            | Kind::UsageImported(_)
            | Kind::PeriodClosed(_)
            | Kind::JobCredited(_)
            | Kind::JobIdsTaken(_)
            | Kind::JobImported(_)
            | Kind::Configured(_)
            | Kind::PartitionUpdated(_)
            | Kind::OwnerKeyMade(_)
            | Kind::NodeRegistered(_)
            | Kind::NodeRemarked(_)
            | Kind::GpuError(_)
            | Kind::NodesPowered(_)
            | Kind::ProgramDue(_)
            | Kind::ProgramEnded(_)
            | Kind::JobReady(_)
            | Kind::CrontabSet(_)
            | Kind::TokenIssued(_)
            | Kind::JobAccruing(_)
            | Kind::JobRemarked(_)
            | Kind::JobHeld(_)
            | Kind::JobStarted(_)
            | Kind::Signalled(_)
            | Kind::StepStarted(_)
            | Kind::StepEnded(_)
            | Kind::ShareEnded(_)
            | Kind::TasksSplit(_)
            | Kind::JobSuspended(_)
            | Kind::JobThawed(_)
            | Kind::JobShrunk(_)
            | Kind::JobExpedited(_)
            | Kind::ExpediteLapsed(_)
            | Kind::JobWarned(_)
            | Kind::Undone(_)
            | Kind::JobAgeRestored(_)
            | Kind::ArrayThrottled(_)
            | Kind::Reserved(_)
            | Kind::Unreserved(_)
            | Kind::DirectoryEdited(_)
            | Kind::UsageDecayed(_)
            | Kind::RequestRefused(_)
            | Kind::PayloadRead(_)
            | Kind::Erased(_)
            | Kind::MilestonePassed(_)
            | Kind::MailDue(_)
            | Kind::MailHandled(_) => None,
        }
    }
}
