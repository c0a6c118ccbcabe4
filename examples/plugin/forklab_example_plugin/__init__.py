"""An example of a forklab plugin, with one objective and one eval."""
