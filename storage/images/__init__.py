"""Decoding and encoding of images, TIFF stacks and videos."""
