"""The nodes that read a training source."""
