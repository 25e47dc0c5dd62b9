"""Per-image features: superpixels, region graphs, Laplacian bases and probe functions."""
