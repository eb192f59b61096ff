"""Reads a rank's weights from a checkpoint's files, or makes dummy ones."""
