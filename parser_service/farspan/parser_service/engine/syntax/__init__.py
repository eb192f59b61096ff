"""The ways in which models write tool calls, each as a reader for the scanner and a writer."""
