"""From settings to a ready engine: check, load, size the cache and warm up."""
