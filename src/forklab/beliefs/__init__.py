"""Hidden Markov worlds, their reward-null kernels, and probes."""
