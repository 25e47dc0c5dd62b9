"""A pixel classifier that is fitted to annotations and gives evidence to the random walk."""
