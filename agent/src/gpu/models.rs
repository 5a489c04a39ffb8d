//! Matches the devices that NVML finds to the types in a node's `Gres`, by name.

use std::cmp::Reverse;

use muster_proto::v1::GpuGroup;

use super::Gpu;

/// The type of each declared GPU, by its index.
pub fn declared(groups: &[GpuGroup]) -> Vec<&str> {
    groups.iter().flat_map(|group| (0..group.count).map(|_| group.model.as_str())).collect()
}

/// Whether a type is part of a device's name, as `2080ti` is of `NVIDIA GeForce RTX 2080 Ti`. The type
/// of a MIG instance, such as `a100_3g.20gb`, may leave out words.
pub fn is_named(gpu: &Gpu, model: &str) -> bool {
    let name = plain(&gpu.name);
    let has_each_word = || model.split('_').all(|word| name.contains(&plain(word)));
    name.contains(&plain(model)) || gpu.is_instance() && has_each_word()
}

/// Like `is_named`, but no digit may follow the match, so `a10` matches an A10 and not an A100.
fn is_named_closely(gpu: &Gpu, model: &str) -> bool {
    let name = plain(&gpu.name);
    let model = plain(model);
    let goes_on =
        |at: usize| name[at + model.len()..].starts_with(|next: char| next.is_ascii_digit());
    name.match_indices(&model).any(|(at, _)| !goes_on(at))
}

fn plain(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphanumeric).map(|it| it.to_ascii_lowercase()).collect()
}

/// Returns every position in `found`, in the order of the node's GPU indexes. Longer type names are
/// matched first. An index whose type matches no device takes the next unmatched device. Undeclared
/// devices come last.
pub fn assign(groups: &[GpuGroup], found: &[Gpu]) -> Vec<usize> {
    let models = declared(groups);
    let mut typed = Vec::from_iter((0..models.len()).filter(|&index| !models[index].is_empty()));
    typed.sort_by_key(|&index| Reverse(models[index].len()));
    let mut left = Vec::from_iter(0..found.len());
    let mut chosen = vec![None; models.len()];
    for index in typed {
        let first = |fits: fn(&Gpu, &str) -> bool| {
            left.iter().position(|&place| fits(&found[place], models[index]))
        };
        let at = first(is_named_closely).or_else(|| first(is_named));
        chosen[index] = at.map(|at| left.remove(at));
    }
    let mut left = left.into_iter();
    let mut places =
        Vec::from_iter(chosen.into_iter().filter_map(|place| place.or_else(|| left.next())));
    places.extend(left);
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(models: &[&str], names: &[&str]) -> Vec<usize> {
        let groups = models.iter().map(|&model| GpuGroup { model: model.into(), count: 1 });
        let found = names.iter().map(|&name| Gpu { name: name.into(), ..Gpu::default() });
        assign(&Vec::from_iter(groups), &Vec::from_iter(found))
    }

    #[test]
    fn an_instance_is_matched_by_its_profile() {
        let name = "NVIDIA A100-SXM4-40GB MIG 3g.20gb".into();
        let instance = Gpu { uuid: "MIG-1".into(), name, ..Gpu::default() };
        let types = ["a100_3g.20gb", "3g.20gb", "a100_1g.5gb"];
        assert_eq!(types.map(|model| is_named(&instance, model)), [true, true, false]);
    }

    #[test]
    fn each_type_gets_a_device_of_its_name() {
        let machine = ["NVIDIA A100-SXM4-40GB", "GeForce RTX 2080 Ti", "NVIDIA A10", "Tesla T4"];
        assert_eq!(assigned(&["t4", "a10", "2080ti", "A100"], &machine), [3, 2, 1, 0]);
        assert_eq!(assigned(&["a10"], &machine), [2, 0, 1, 3]);
        assert_eq!(assigned(&["", "nvidia", "nvidia_a100-sxm4"], &machine), [1, 2, 0, 3]);
        assert_eq!(assigned(&["big", "small"], &machine), [0, 1, 2, 3]);
        assert_eq!(assigned(&["a100", "t4", "t4"], &machine[3..]), [0]);
    }
}
