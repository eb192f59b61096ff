"""Where cached keys and values live: the hashes that name blocks, and the pool of pages that holds them."""
