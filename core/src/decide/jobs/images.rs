//! The container image that an outcome records.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{ContainerImage, JobSpec, Outcome, StepSpec};
use muster_slurm::job_options::container::image_name;
use muster_slurm::limits::{IMAGE_DIGESTS, IMAGE_NAME_BYTES};
use muster_slurm::shape::has_script;
use muster_slurm::syntax::image::is_digest;

use crate::facts::JobRun;

/// The first outcome's image, with the digests of all that have one. What nodes sent is bounded here.
pub fn combined<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> Option<Box<ContainerImage>> {
    let mut images = outcomes.filter_map(|outcome| outcome.container.as_deref()).peekable();
    let name = &images.peek().copied()?.name;
    let digests = images.flat_map(|image| &image.digests).filter(|digest| is_digest(digest));
    Some(Box::new(ContainerImage {
        name: name[..name.floor_char_boundary(IMAGE_NAME_BYTES)].into(),
        digests: BTreeSet::from_iter(digests).into_iter().take(IMAGE_DIGESTS).cloned().collect(),
    }))
}

/// The image of a step whose nodes told of none, as when they were lost. An ended step does not keep its options.
pub fn as_asked(step: &StepSpec) -> Option<Box<ContainerImage>> {
    let name = image_name(&step.tasks.as_ref()?.container)?.into();
    Some(Box::new(ContainerImage { name, digests: Vec::new() }))
}

/// An allocation has no script, so its image is that of the steps that ran the image that it names.
/// `earlier` are the events that the same decision has yielded so far.
pub fn take_from_steps(outcome: &mut Outcome, spec: &JobSpec, run: &JobRun, earlier: &[Kind]) {
    let Some(asked) = image_name(&spec.container).filter(|_| !has_script(spec)) else {
        return;
    };
    let just_ended = earlier.iter().filter_map(|event| {
        let Kind::StepEnded(ended) = event else { return None };
        ended.outcome.as_ref()
    });
    let steps = run.past_steps.values().filter_map(|step| step.outcome.as_ref()).chain(just_ended);
    let ran_it = |step: &&Outcome| step.container.as_ref().is_some_and(|image| image.name == asked);
    outcome.container = combined(steps.filter(ran_it));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_got_different_images_all_leave_their_digests() {
        let digest = |digit: &str| format!("sha256:{}", digit.repeat(64));
        let ran = |digests: &[String]| {
            let image = ContainerImage { name: "é".repeat(1000), digests: digests.into() };
            Outcome { container: Some(image.into()), ..Outcome::default() }
        };
        let nodes = [
            Outcome::default(),
            ran(&[digest("b")]),
            ran(&[digest("a"), "\x1b[2J".into()]),
            ran(&[digest("b")]),
        ];
        let image = combined(nodes.iter()).unwrap();
        assert_eq!(image.digests, [digest("a"), digest("b")]);
        assert_eq!(image.name.len(), IMAGE_NAME_BYTES);
        assert_eq!(combined(nodes[..1].iter()), None);
    }
}
