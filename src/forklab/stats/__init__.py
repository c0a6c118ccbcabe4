"""Intervals, verdicts, power and alarms."""
