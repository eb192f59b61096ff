"""Picks a worker for each request, and another when that one is lost."""
