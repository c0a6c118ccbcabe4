"""Scores within a stage: averaged over its last checkpoints, or read where runs have come equally far."""
