"""The worker's process: its heap and its progress bars."""
