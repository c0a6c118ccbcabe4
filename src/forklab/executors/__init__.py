"""Where nodes run: in this process, in workers, under torchrun or on Slurm."""
