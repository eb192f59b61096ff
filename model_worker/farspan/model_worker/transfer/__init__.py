"""Moves a rank's pages to and from the ranks of other workers, over NIXL."""
