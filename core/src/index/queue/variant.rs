//! The ways in which one waiting job could start: under each of its QOS, on the nodes that it prefers,
//! and in each magnetic reservation that admits it. The job is queued once for each way.

use std::borrow::Cow;
use std::sync::Arc;

use muster_proto::v1::{JobSpec, PartitionConfig};
use muster_slurm::syntax::constraint;

use crate::facts::Job;
use crate::index::fit::demand::JobDemand;
use crate::index::fit::reserved::{admits, flags};
use crate::index::resources::IndexedFacts;

/// The magnetic reservations that are tried for one job.
const MAGNETS: usize = 8;

/// What one way changes of a job. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobVariant {
    /// Of one job's variants with the same priority, the lowest is tried first.
    pub position: u16,
    qos: Option<Box<str>>,
    /// The reservation to whose nodes the job keeps. It is a magnetic one, or the job's own `FLEX` one.
    reservation: Option<Box<str>>,
    is_preferred: bool,
}

impl JobVariant {
    pub fn all(state: &IndexedFacts, job: &Job) -> Vec<Self> {
        let spec = &*job.spec;
        if spec.component.is_some() {
            return vec![Self::default()];
        }
        let is_tried = |it: &&_| match &*spec.reservation {
            "" => flags(it).magnetic && admits(state, it, &job.owner, spec),
            own => flags(it).flex && it.name == own && !it.nodes.is_empty(),
        };
        let reservations = state.reservations().filter(is_tried).take(MAGNETS);
        let reservations = reservations.map(|it| Some(it.name.as_str())).chain([None]);
        let has_preference = spec.resources.as_ref().is_some_and(|it| !it.preferred.is_empty());
        let choices = spec.qos_choices.iter().map(|qos| Some(qos.as_str()));
        let choices = choices.chain(spec.qos_choices.is_empty().then_some(None));
        let mut all = Vec::new();
        for reservation in reservations {
            for qos in choices.clone() {
                for is_preferred in has_preference.then_some(true).into_iter().chain([false]) {
                    all.push(Self {
                        position: all.len() as u16,
                        qos: qos.map(Box::from),
                        reservation: reservation.map(Box::from),
                        is_preferred,
                    });
                }
            }
        }
        all
    }

    /// Whether the variant is taken only if the job can start at once. The job waits as another variant.
    pub fn is_optional(&self) -> bool {
        self.is_preferred || self.reservation.is_some()
    }

    /// The specification that the job would start with.
    pub fn spec<'a>(&self, spec: &'a JobSpec) -> Cow<'a, JobSpec> {
        let mut spec = Cow::Borrowed(spec);
        if let Some(qos) = self.qos.as_deref().filter(|qos| *qos != spec.qos) {
            spec.to_mut().qos = qos.into();
        }
        if let Some(magnet) = self.reservation.as_deref().filter(|_| spec.reservation.is_empty()) {
            spec.to_mut().reservation = magnet.into();
            spec.to_mut().is_drawn_in = true;
        }
        spec
    }

    pub fn job<'a>(&self, job: &'a Job) -> Cow<'a, Job> {
        match self.spec(&job.spec) {
            Cow::Borrowed(_) => Cow::Borrowed(job),
            Cow::Owned(spec) => Cow::Owned(Job { spec: Arc::new(spec), ..job.clone() }),
        }
    }

    pub fn demand(
        &self,
        spec: &JobSpec,
        partition: &PartitionConfig,
        state: &IndexedFacts,
    ) -> JobDemand {
        let mut demand = JobDemand::new(&self.spec(spec), partition, state);
        demand.roams &= self.reservation.is_none();
        if let Some(asked) = spec.resources.as_ref().filter(|_| self.is_preferred) {
            demand.constraint = constraint::parse(&asked.preferred).unwrap_or_default();
        }
        demand
    }
}
