//! The site's programs for power and for jobs, which act on the simulated machines.

use std::io;
use std::sync::Arc;

use muster_controller::ProgramCall;
use muster_slurm::syntax::hostlist;
use tokio::time::sleep;

use super::{NODES, Sim, lock, millis};

/// The settings of a site that has these programs. Two nodes stay up for the users' commands.
pub(super) const SETTINGS: &str = "ResumeProgram=/resume
    SuspendProgram=/suspend
    RebootProgram=/reboot
    SuspendTime=1
    SuspendTimeout=1
    ResumeTimeout=6
    SuspendExcNodes=n[0-1]
    PrologSlurmctld=/prolog
    JobCompType=jobcomp/script
    JobCompLoc=/completion
    ScronParameters=enable";

impl Sim {
    pub(super) fn run_administrative(self: &Arc<Self>, call: &ProgramCall) -> io::Result<()> {
        let names =
            call.arguments.iter().flat_map(|list| hostlist::expand(list).unwrap_or_default());
        let nodes = names.filter_map(|name| NODES.iter().position(|node| *node == name));
        match &*call.program {
            "/suspend" => nodes.for_each(|node| self.switch_off(node)),
            "/resume" if self.rng().u32(..8) == 0 => self.count("seen: nodes that never came", 1),
            "/resume" => nodes.for_each(|node| self.reboot(node)),
            "/prolog" if self.rng().u32(..400) == 0 => {
                return Err(io::Error::other("it was unlucky"));
            }
            "/completion" => {
                let job = call.variables.iter().find(|(name, _)| *name == "JOBID");
                self.checker().completed(job.and_then(|(_, id)| id.parse().ok()).unwrap_or(0));
            }
            _ => {}
        }
        Ok(())
    }

    /// A node comes back as a new machine. A program may run twice, and then finds its node in use.
    fn switch_off(&self, node: usize) {
        self.note(NODES[node], "is switched off");
        self.count("seen: nodes switched off", 1);
        self.checker().excuse(NODES[node]);
        self.power_off(node, true);
        lock(&self.machines[node]).is_off = true;
    }

    pub(super) fn reboot(self: &Arc<Self>, node: usize) {
        let sim = self.clone();
        tokio::spawn(async move {
            sim.switch_off(node);
            sleep(millis(sim.rng().u64(..1500))).await;
            lock(&sim.machines[node]).is_off = false;
            sim.start_agent(node);
        });
    }
}
