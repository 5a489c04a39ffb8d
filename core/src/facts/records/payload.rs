//! The names of the attachments that hold the script, environment and command line of a job or a step.

use muster_proto::v1;
use muster_slurm::units::AttachmentName;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PayloadNames {
    pub script: AttachmentName,
    pub environment: AttachmentName,
    pub invocation: AttachmentName,
}

impl PayloadNames {
    pub fn all(self) -> [AttachmentName; 3] {
        [self.script, self.environment, self.invocation]
    }
}

impl From<PayloadNames> for v1::PayloadNames {
    fn from(names: PayloadNames) -> Self {
        Self {
            script: names.script.into(),
            environment: names.environment.into(),
            invocation: names.invocation.into(),
        }
    }
}

impl TryFrom<&v1::PayloadNames> for PayloadNames {
    type Error = std::array::TryFromSliceError;

    fn try_from(names: &v1::PayloadNames) -> Result<Self, Self::Error> {
        Ok(Self {
            script: AttachmentName(names.script[..].try_into()?),
            environment: AttachmentName(names.environment[..].try_into()?),
            invocation: AttachmentName(names.invocation[..].try_into()?),
        })
    }
}
