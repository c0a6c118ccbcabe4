"""`forklab gpu-check`, and the speed benchmark that it shares with `make bench`."""
