"""The generators behind `{generator: NAME}` sources."""
