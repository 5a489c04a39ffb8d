//! The controller daemon: the core, run on the replicated log.
