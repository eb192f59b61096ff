"""Chat templates: from messages to text."""
