"""What every service shares: serving, channels, errors, and the checkpoint to serve with its vocabulary."""
