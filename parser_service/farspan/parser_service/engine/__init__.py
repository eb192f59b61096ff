"""The stream parser's engine: dialects, the scanner and the syntaxes of tool calls."""
