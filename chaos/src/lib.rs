//! Muster under faults, and the checkers that judge how it fared.

pub mod check;
pub mod planted;
pub mod real;
pub mod sim;
