//! The controllers, each with its role and how far it is behind.

use maud::{Markup, html};
use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;
use muster_slurm::syntax::counted;

pub fn render(statuses: Option<Vec<ControllerStatus>>, is_live: bool) -> Markup {
    let newest = statuses.iter().flatten().map(|status| status.applied).max().unwrap_or(0);
    html! {
        section #controllers data-live {
            h2 { "Controllers" @if !is_live { " " small { "Roles are not in the log, and are known only for the present." } } }
            ul.cards { @for status in statuses.iter().flatten() { (card(status, newest)) } }
        }
    }
}

fn card(status: &ControllerStatus, newest: u64) -> Markup {
    let (role, tone) = match status.role() {
        role @ Role::Leader => (role, "good"),
        role @ Role::Follower => (role, "calm"),
        role @ (Role::Candidate | Role::Learner) => (role, "wait"),
        role @ Role::Unreachable => (role, "bad"),
    };
    let name = role.as_str_name().to_lowercase();
    html! {
        li data-role=(name) {
            strong { (status.name) } " " span.badge.(tone) { (name) }
            @if status.disk_full { " " span.badge.bad { "disk full" } }
            small {
                (status.address)
                @if role != Role::Unreachable {
                    " · term " (status.term) " · lag " (counted(newest - status.applied, "record"))
                }
            }
        }
    }
}
