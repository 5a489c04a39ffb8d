//! The container image that an outcome records.

use std::collections::BTreeSet;

use muster_proto::v1::{ContainerImage, JobSpec, Outcome};
use muster_slurm::job_options::container::image_name;
use muster_slurm::limits::{IMAGE_DIGESTS, IMAGE_NAME_BYTES};
use muster_slurm::syntax::image::is_digest;

/// The first outcome's image, with the digests of all that have one. What nodes sent is bounded here.
pub fn combined<'a>(
    outcomes: impl Iterator<Item = &'a Outcome>,
) -> Option<Box<ContainerImage>> {
    let mut images = outcomes.filter_map(|outcome| outcome.container.as_deref()).peekable();
    let name = &images.peek().copied()?.name;
    let digests = images.flat_map(|image| &image.digests).filter(|digest| is_digest(digest));
    Some(Box::new(ContainerImage {
        name: name[..name.floor_char_boundary(IMAGE_NAME_BYTES)].into(),
        digests: BTreeSet::from_iter(digests).into_iter().take(IMAGE_DIGESTS).cloned().collect(),
    }))
}

/// The image of an allocation, which has no script. It is that of the steps that ran the job's image.
pub fn of_steps<'a>(
    spec: &JobSpec,
    steps: impl Iterator<Item = &'a Outcome>,
) -> Option<Box<ContainerImage>> {
    let asked = image_name(&spec.container)?;
    combined(steps.filter(|step| step.container.as_ref().is_some_and(|image| image.name == asked)))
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
