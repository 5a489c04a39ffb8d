//! A durable, hash-chained log of opaque records, replicated by Raft.
