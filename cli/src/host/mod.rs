//! The options that describe this host: its folders, its name and its address.

mod folders;
mod name;

pub use folders::{ControllerFolders, StateFolder, reset_controller_data};
pub use name::HostNameArgs;
