"""Judges score replies: as evals, as rewards and in `forklab judge`.

An eval's judges read stored replies, so a change of judge trains and samples nothing again.
"""
