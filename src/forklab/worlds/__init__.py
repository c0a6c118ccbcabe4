"""The hidden Markov worlds of Fates: their beliefs, the stage that trains on them, and their evals."""
