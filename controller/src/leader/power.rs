//! The leader's side of power saving, and of the jobs that wait for a boot or for `PrologSlurmctld`.

use muster_core::decide;
use muster_core::sessions::TICK;
use muster_proto::v1::ProgramEnded;
use muster_slurm::units::JobId;

use super::state::LeaderState;

impl LeaderState {
    pub(super) fn tick_power(&mut self) {
        if self.switches_power {
            let known = self.soft_state();
            let events = self.power.tick(&self.state, &known, TICK);
            self.record(None, events);
        }
        // One check covers all components of a heterogeneous job, and their ids are consecutive.
        let mut waiting = Vec::from_iter(self.state.configuring());
        waiting.dedup_by_key(|job| job.first_component().unwrap_or(job.id()));
        for job in Vec::from_iter(waiting.into_iter().map(|job| job.id())) {
            // The jobs that do not fit in this round are still ready at the next tick.
            if !self.is_full() {
                self.launch_if_ready(job);
            }
        }
    }

    pub(super) fn on_program(&mut self, ended: ProgramEnded) {
        let attempt =
            self.state.programs().get(ended.kind(), ended.serial).and_then(|due| due.attempt);
        self.record(None, decide::programs::ended(&self.state, ended));
        attempt.into_iter().for_each(|attempt| self.launch_if_ready(JobId(attempt.job)));
    }

    fn launch_if_ready(&mut self, id: JobId) {
        let ready = |node: &str| self.node_sessions.is_ready(node);
        let events = self.state.job(id).map(|job| decide::launch_if_ready(&self.state, job, ready));
        self.record(None, events.unwrap_or_default());
    }
}
