"""The evals that measure a model of a world."""
