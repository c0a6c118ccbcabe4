"""The content-keyed store."""
