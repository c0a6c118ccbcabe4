"""School mathematics, with one generator for each Common Core standard."""
