//! `scancel --dry-run`: rehearses together all the requests that `scancel` would send. It asks about no
//! job, and has the errors and the exit status of the real command.

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::reply;
use muster_slurm::refusal::Code;

use super::{ScancelSettings, refused};
use crate::rehearsal;

impl ScancelSettings {
    pub(super) fn rehearse(&self, client: &mut BlockingClient) -> Result<(), Exit> {
        let of_steps = self.steps.iter().map(|step| self.step_request(client, step));
        let of_steps = of_steps.collect::<Result<Vec<_>, _>>()?;
        let filters = if self.names_only_steps() { Vec::new() } else { self.filters() };
        let of_jobs = filters.into_iter().map(|filter| self.request(filter));
        let actions = of_steps.iter().flatten().cloned().chain(of_jobs).map(Action::Cancel);
        let rehearsed = rehearsal::ask(client, actions)?.map_err(|refusal| refused(&refusal))?;
        console::print(rehearsal::text(&rehearsed))?;

        let mut refusals = rehearsed.replies.into_iter().map(|reply| match reply.result {
            Some(reply::Result::JobsChanged(changed)) => changed.refusals,
            _ => Vec::new(),
        });
        let mut exit = Exit::silent(0);
        for (step, request) in self.steps.iter().zip(of_steps) {
            let refusal = match request {
                Some(_) => refusals.next().and_then(|mut all| all.pop()).map(|it| it.code()),
                None => Some(Code::InvalidJobId),
            };
            exit = self.report_step(exit, step, refusal);
        }
        Err(refusals.flatten().fold(exit, |exit, refusal| self.report(exit, &refusal)))
    }
}
