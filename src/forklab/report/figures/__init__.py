"""Drawing charts, and writing them to files."""
