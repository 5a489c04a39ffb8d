//! What is still owed to a job whose supervisor was killed, or whose node crashed: a line in its output,
//! and its Epilog.

use std::{fs, io};

use prost::Message;

use super::Assignment;
use super::epitaph::Epitaph;
use super::family::Family;
use super::job::{Fault, Job};
use super::node_hook::NodeHook;
use super::sys::wait_for;
use crate::cgroup::Tree;
use crate::spool::Folder;

/// Keeps what another process needs to run the Epilog. The script and the environment are left out.
pub fn owe_epilog(folder: &Folder, assignment: &mut Assignment) -> io::Result<()> {
    let payload = assignment.launch.payload.take();
    let bytes = assignment.encode_to_vec();
    assignment.launch.payload = payload;
    folder.keep_epilog(&bytes)
}

/// The error says how the Epilog failed.
pub fn settle(folder: &Folder) -> Result<(), String> {
    if let Some(epitaph) = Epitaph::left_in(folder) {
        epitaph.write();
        // Left there, it would at worst be written twice.
        let _ = fs::remove_file(folder.epitaph());
    }
    let bytes = fs::read(folder.epilog()).unwrap_or_default();
    // A power cut may have left a part of it.
    let assignment = Assignment::decode(&*bytes).unwrap_or_default();
    let Ok(job) = Job::new(&assignment, folder) else { return Ok(()) };
    let detail = |Fault(outcome)| outcome.detail;
    let mut family = Family::new(None).map_err(detail)?;
    let mut hook =
        NodeHook::epilog(&job, folder, &mut family, &Tree::default(), None).map_err(detail)?;
    while hook.goes_on(&mut family) {
        wait_for(&[&family.deaths], hook.next_check());
        family.reap();
    }
    hook.finish(&job, &mut family)
}
