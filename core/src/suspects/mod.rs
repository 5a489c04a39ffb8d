//! Finds the nodes and GPUs on which jobs fail more than chance allows. `docs/suspects.md` gives the method.
//!
//! [`Evidence`] turns ended attempts and GPU errors into a [`Sample`], and makes the report of what [`search`]
//! finds there. The work grows with the number of places that the attempts had. It uses floats, so the leader
//! logs what it found and no replay works it out again.
//!
//! Each module uses only those listed before it:
//!
//! | Module | Job |
//! |---|---|
//! | `sample` | the attempts, cut down to what the search reads |
//! | `groups` | which attempts may be compared with each other |
//! | `likelihood` | the arithmetic |
//! | `trials` | how strongly the attempts speak against one place |
//! | `search` | which places are named |
//! | `figures` | the counts that are shown for a suspect |
//! | `evidence` | from the history to the report |

mod evidence;
mod figures;
mod groups;
mod likelihood;
mod sample;
mod search;
mod trials;

pub use evidence::{Evidence, USUAL_SPAN};
pub use sample::{Failure, Place, PlaceId, Run, RunClass, Sample};
pub use search::{Finding, Findings, search};
