//! Cleans up after a job whose supervisor was killed or whose node crashed: writes a line to its
//! output, removes its containers, X11 cookies and private folders, and runs its Epilog.

use std::{fs, io};

use prost::Message;

use super::container::JobContainers;
use super::error_line::log;
use super::fault::StartFault;
use super::hooks::node::NodeHook;
use super::job::LaunchedJob;
use super::notice::lost_job::LostJobNotice;
use super::process::tree::ProcessTree;
use super::protocol::orders::UnitAssignment;
use super::sys::wait_for;
use super::{private_dirs, x11};
use crate::cgroup::CgroupTree;
use crate::spool::UnitFolder;

/// Saves the assignment, without the script and the environment, so that another process can run
/// the Epilog.
pub fn save_for_epilog(folder: &UnitFolder, assignment: &mut UnitAssignment) -> io::Result<()> {
    let payload = assignment.launch.payload.take();
    let bytes = assignment.encode_to_vec();
    assignment.launch.payload = payload;
    folder.keep_epilog(&bytes)
}

/// Writes the saved line and runs the saved Epilog, if any. An error says how the Epilog failed.
pub fn run(folder: &UnitFolder) -> Result<(), String> {
    if let Some(lost_notice) = LostJobNotice::left_in(folder) {
        lost_notice.write();
        // If the removal fails, the line is at worst written twice.
        let _ = fs::remove_file(folder.lost_notice());
    }
    JobContainers::left_in(folder).iter().for_each(JobContainers::remove);
    x11::clean_up(folder);
    if let Err(failure) = private_dirs::clean_up(folder) {
        log(folder, &io::Error::other(failure));
    }
    let bytes = fs::read(folder.epilog()).unwrap_or_default();
    // A power cut may have truncated the file.
    let assignment = UnitAssignment::decode(&*bytes).unwrap_or_default();
    let Ok(job) = LaunchedJob::new(&assignment, folder) else { return Ok(()) };
    let detail = |StartFault(outcome)| outcome.detail;
    let mut processes = ProcessTree::new(None).map_err(detail)?;
    let mut hook = NodeHook::epilog(&job, folder, &mut processes, &CgroupTree::default(), None)
        .map_err(detail)?;
    while hook.is_running(&mut processes) {
        wait_for(&[&processes.child_exits], hook.next_check());
        processes.reap();
    }
    hook.finish(&job, &mut processes)
}
