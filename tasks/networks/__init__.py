"""Inference with pretrained networks: the DINOv2 backbone and SAM 2."""
