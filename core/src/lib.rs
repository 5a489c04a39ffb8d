//! The cluster as pure code: state, policy, scheduler and Slurm's syntaxes.
