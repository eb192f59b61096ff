"""Pictures in a prompt: when the vision tower runs, and where its output goes."""
