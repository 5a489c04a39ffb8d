//! The texts of a specification that tend to differ between jobs that ask for the same things.

use std::mem::take;
use std::sync::Arc;

use muster_proto::v1::JobSpec;
use prost::Message;

use super::interner::Interner;

/// A job's name, comment and paths. They are kept apart, so that jobs can share the rest of a
/// specification.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobLabels {
    pub(super) name: Arc<str>,
    /// An encoded specification that has only the other labels.
    pub(super) others: Arc<Vec<u8>>,
}

impl JobLabels {
    /// Moves the labels out of a specification.
    pub fn take_from(spec: &mut JobSpec) -> Self {
        let others = JobSpec {
            comment: take(&mut spec.comment),
            admin_comment: take(&mut spec.admin_comment),
            extra: take(&mut spec.extra),
            work_dir: take(&mut spec.work_dir),
            submit_dir: take(&mut spec.submit_dir),
            command: take(&mut spec.command),
            stdin: take(&mut spec.stdin),
            stdout: take(&mut spec.stdout),
            stderr: take(&mut spec.stderr),
            ..JobSpec::default()
        };
        Self { name: take(&mut spec.name).into(), others: others.encode_to_vec().into() }
    }

    /// Shares the comment and the paths with other jobs that have the same ones.
    pub(in crate::facts) fn interned(self, interner: &Interner<Vec<u8>>) -> Self {
        Self { others: interner.intern(Arc::unwrap_or_clone(self.others)), ..self }
    }

    /// Puts the labels back.
    pub fn added_to(&self, mut spec: JobSpec) -> JobSpec {
        spec.merge(&self.others[..]).expect("`take_from` encoded these bytes");
        spec.name = self.name().into();
        spec
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn comment(&self) -> String {
        self.added_to(JobSpec::default()).comment
    }

    pub(super) fn bytes(&self) -> usize {
        self.name.len() + self.others.len()
    }
}
