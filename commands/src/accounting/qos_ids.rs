//! The ids of QOS. The log has none, so every command that shows one takes it from here.

use muster_slurm::associations::{Associations, NORMAL};

/// `normal` has the id 1, and the other QOS follow by name.
#[derive(Default)]
pub struct QosIds {
    /// The names other than `normal`, sorted.
    others: Vec<String>,
}

impl QosIds {
    /// `directory` must be without deleted records, which would shift the ids of the others.
    pub fn of(directory: &Associations) -> Self {
        Self { others: directory.qos.keys().filter(|name| *name != NORMAL).cloned().collect() }
    }

    /// 0 for a QOS that the cluster does not have.
    pub fn id(&self, name: &str) -> u32 {
        match self.others.binary_search_by(|other| other.as_str().cmp(name)) {
            Ok(index) => index as u32 + 2,
            Err(_) => u32::from(name == NORMAL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::builders::with_qos;

    #[test]
    fn normal_is_first_and_the_others_follow_by_name() {
        let ids = QosIds::of(&with_qos(&["scavenger", "high", "low"]));
        let names = ["normal", "high", "low", "scavenger", "gone", ""];
        assert_eq!(names.map(|name| ids.id(name)), [1, 2, 3, 4, 0, 0]);
    }
}
