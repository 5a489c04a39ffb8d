//! What both ends of `--x11` share. [`authority`] is the format of the files that hold cookies, [`setup`]
//! is the start of the X protocol, and [`tunnel`] carries X connections over a step stream.

pub mod authority;
pub mod setup;
pub mod tunnel;
