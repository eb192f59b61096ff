"""Where cached keys and values live: the hashes that name blocks, the pool of pages, and the index across workers."""
