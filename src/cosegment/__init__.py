"""Segment the objects that a set of images has in common, with no annotations or a few.

The command line is a thin layer over these functions, so both give the same masks. The functions work in a
script without a ``__main__`` guard, and in a notebook. They print nothing unless ``progress=True``.
Warnings, such as a skipped image, go to the ``cosegment`` logger. Every error that the caller can correct
is a `CosegmentError`.
"""

import os

import lazy_loader

# ONNX Runtime sends telemetry unless this is set before it is imported. Its API switch takes effect too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The names in __init__.pyi are imported on first use, which keeps `--help` and worker startup fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
