"""In-process queries on a finished run, for the review interface."""
