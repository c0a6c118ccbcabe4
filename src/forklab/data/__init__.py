"""Reading, selecting, mixing and packing data."""
