//! The node daemon: it relays commands and runs jobs under supervisors.
