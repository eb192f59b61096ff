"""Images and video: the vision towers, and the cache of their outputs."""
