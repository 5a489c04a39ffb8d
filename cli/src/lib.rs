//! A batch scheduler that answers to Slurm's commands and survives the loss of a controller.
