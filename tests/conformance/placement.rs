//! Compares what 500 random requests get with what Slurm gave them. `placement/differences.tsv` has
//! Muster's answer wherever it differs on purpose, under a comment that says why.

use std::collections::BTreeMap;

use crate::support::Cluster;

const ANSWERS: &str = include_str!("placement/answers.tsv");
const DIFFERENCES: &str = include_str!("placement/differences.tsv");

fn rows(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('\t'))
}

pub fn check() -> Result<(), String> {
    let slurm = BTreeMap::from_iter(rows(ANSWERS));
    let kept = BTreeMap::from_iter(rows(DIFFERENCES));
    if let Some((request, _)) =
        kept.iter().find(|(request, own)| slurm.get(*request).is_none_or(|it| it == *own))
    {
        return Err(format!("differences.tsv lists {request}, which is no difference"));
    }
    let cluster = Cluster::with_conf(include_str!("placement/cluster.conf"));
    let folder = format!("{}/placement", crate::HERE);
    let answers = cluster.sh(&format!("cut -f1 {folder}/answers.tsv | {folder}/ask"));
    let answers = BTreeMap::from_iter(rows(&answers));
    let wrong = slurm.iter().filter_map(|(request, recorded)| {
        let answer = answers.get(request).unwrap_or(&"no answer");
        let expected = kept.get(request).unwrap_or(recorded);
        (answer != expected).then(|| format!("{request}\t{answer}\tnot {expected}\n"))
    });
    Some(String::from_iter(wrong)).filter(|lines| !lines.is_empty()).map_or(Ok(()), Err)
}
