"""Refinement of per-region scores to pixel priors, full-resolution masks and alpha mattes."""
