//! `sacctmgr modify job`: remarks on a job that has ended.

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::JobRemarks;
use muster_proto::v1::command::Action;
use muster_slurm::syntax::number;

use super::words::{AssignmentSign, RequestWord, complaint};
use super::{SacctmgrShell, confirm, refused};
use crate::queries;

pub fn modify(
    shell: &mut SacctmgrShell,
    conditions: &[RequestWord],
    settings: &[RequestWord],
) -> Result<(), Exit> {
    shell.check_writable()?;
    let mut jobs = Vec::new();
    for word in conditions {
        if word.has("J[obID]") || word.sign == AssignmentSign::Bare {
            for id in word.list() {
                jobs.push(
                    number(&id).ok_or_else(|| complaint(format_args!("Invalid job id: {id}")))?,
                );
            }
        } else if word.has("C[luster]") {
            queries::check_clusters(
                &word.list(),
                &shell.load(queries::name_query())?.cluster_name,
            )?;
        } else {
            return Err(complaint(format_args!("Unknown condition: {word}")));
        }
    }
    let mut remarks = JobRemarks::default();
    for word in settings {
        let text = Some(word.value.to_owned());
        match word {
            _ if word.has("Ad[minComment]") => remarks.admin_comment = text,
            _ if word.has("Com[ment] DerivedExitS[tring] DerivedES") => remarks.comment = text,
            _ if word.has("Ex[tra]") => remarks.extra = text,
            _ if word.has("Sy[stemComment]") => remarks.system_comment = text,
            _ if word.has("NewW[CKey]") => remarks.wckey = text,
            _ if word.has("D[erivedExitCode] DerivedEC") => {
                let code = number::<u8>(word.value)
                    .ok_or_else(|| complaint("An exit code is from 0 to 255."))?;
                remarks.derived_exit_code = Some(code.into());
            }
            _ => return Err(complaint(format_args!("Unknown option: {word}"))),
        }
    }
    if jobs.is_empty() || settings.is_empty() {
        return Err(complaint("Give a JobID, and something to set."));
    }
    if !shell.immediate && !shell.dry_run && !confirm("Would you like to commit changes?")? {
        return console::print(" Changes Discarded\n");
    }
    let mut effects = String::new();
    for (&job, nth) in jobs.iter().zip(0..) {
        let sent = shell.send([Action::Remark(JobRemarks { job, ..remarks.clone() })])?;
        effects = sent.map_err(|refusal| refused(refusal.code(), &refusal.detail))?;
        if !shell.quiet {
            console::print(format!(
                "{}  {job}\n",
                if nth == 0 { " Modified jobs...\n" } else { "" }
            ))?;
        }
    }
    // A remark bears on no live job, so each dry run says the same.
    console::print(effects)
}
