//! Loads what `sacctmgr -P show qos` prints, since Slurm's dump leaves a site's QOS out.

use super::change::EntityChange;
use super::draft::AssociationsDraft;
use super::words::{RequestWord, SacctmgrEntity, matches_keyword};

/// Each line that is not blank, with its number and its cells.
fn rows(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')));
    lines
        .filter(|(_, line)| !line.trim().trim_matches('|').is_empty())
        .map(|(number, line)| (number, line.split('|').map(str::trim).collect()))
}

pub fn is_one(text: &str) -> bool {
    rows(text).next().is_some_and(|(_, cells)| cells.len() > 1 && matches_keyword(cells[0], "Name"))
}

/// An empty cell changes nothing. An error comes with the number of its line.
pub fn load(draft: &mut AssociationsDraft, text: &str) -> Result<(), (usize, String)> {
    let all = Vec::from_iter(rows(text));
    let [(_, headings), rows @ ..] = &all[..] else { return Ok(()) };
    // A QOS may preempt one that comes later.
    rows.iter().for_each(|(_, cells)| draft.put_qos(&cells[0].to_ascii_lowercase(), &[]));
    for (number, cells) in rows {
        muster_slurm::associations::word("QOS", cells[0]).map_err(|fault| (*number, fault))?;
        if cells.len() != headings.len() {
            return Err((
                *number,
                format!("it has {} columns, and the heading has {}", cells.len(), headings.len()),
            ));
        }
        let set = headings
            .iter()
            .zip(cells)
            .skip(1)
            .filter(|(key, value)| !value.is_empty() && **key != "ID");
        let mut changes = Vec::new();
        for setting in set.map(|(key, value)| format!("{key}={value}")) {
            let word = RequestWord::new(&setting);
            let change = EntityChange::parse(&word, SacctmgrEntity::Qos, &draft.after);
            changes.push(change.map_err(|fault| (*number, fault.text(&word)))?);
        }
        draft.put_qos(&cells[0].to_ascii_lowercase(), &changes);
    }
    Ok(())
}
