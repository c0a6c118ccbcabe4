"""Planned looks: intervals that hold at all of them, and when to stop."""
