"""Jobs that version 0.1.0 queued unpickle their entry point from this module."""

from forklab.executors.slurm_job import RunBundle

__all__ = ["RunBundle"]
