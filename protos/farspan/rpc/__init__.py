"""What every service shares: serving, channels, errors, and finding the checkpoint to serve."""
