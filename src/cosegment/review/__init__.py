"""Interactive mask correction: a review session on an output directory, and its local web server."""
