"""Running a whole study, and the Python API."""
