"""The kinds of source that have rows."""
