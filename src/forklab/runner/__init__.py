"""Planning and executing a study: where sources, training and evals meet."""
