//! Dry runs. None may change anything, so the log's checkers know nothing of their commands.

use muster_proto::v1::command::Action;
use muster_proto::v1::{Command, RehearsalQuery};
use prost::Message;

use super::{WorkloadInputs, control, sharing};

pub fn query(draw: &mut WorkloadInputs) -> RehearsalQuery {
    let command = |_| {
        let action = match draw.rng.u32(..6) {
            0 => {
                draw.mostly_as_root();
                Action::Configure(control::configure(draw))
            }
            1 => Action::EditDirectory(sharing::edit_directory(draw)),
            2 => Action::Remark(control::remark(draw)),
            _ => Action::Cancel(control::cancel(draw)),
        };
        Command { action: Some(action), ..Command::default() }.encode_to_vec().into()
    };
    RehearsalQuery { commands: (0..2).map(command).collect() }
}
