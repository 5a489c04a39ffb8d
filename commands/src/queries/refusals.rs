//! Turns the cluster's refusals into a command's errors.

use muster_client::console::Exit;
use muster_proto::v1::{Answer, Refusal};
use muster_slurm::refusal;

pub fn refusal_text(refusal: &Refusal) -> String {
    match (refusal::message(refusal.code()), &*refusal.detail) {
        (message, "") => message.to_owned(),
        (message, detail) => format!("{message}: {detail}"),
    }
}

pub fn refused(refusal: Refusal) -> Exit {
    Exit::error(refusal_text(&refusal))
}

pub fn granted(mut answer: Answer) -> Result<Answer, Exit> {
    answer.refused.take().map_or(Ok(answer), |refusal| Err(refused(refusal)))
}
