"""From a study to its graph of keyed nodes, what is cached, and the cost."""
