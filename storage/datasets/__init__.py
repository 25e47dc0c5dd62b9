"""Discovery of the images that make up an input data set."""
