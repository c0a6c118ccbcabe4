"""Reading results that were made outside forklab."""
