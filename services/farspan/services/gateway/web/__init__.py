"""The page at `/`: its static files, and the data that it shows."""
