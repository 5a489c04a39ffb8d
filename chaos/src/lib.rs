//! Runs Muster under faults, and checks that it keeps its promises.
//!
//! [`sim`] runs a whole cluster on one thread, from a seed. [`real`] injects faults into real processes.
//! Both pass what they observe to [`check`], which reports the first rule that is broken. [`planted`]
//! adds known bugs to a copy of the source, to show that the checkers catch them.

pub mod check;
pub mod planted;
pub mod real;
pub mod sim;
