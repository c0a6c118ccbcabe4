"""Measurements of a checkpoint, one record per item."""
