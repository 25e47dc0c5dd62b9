"""Post-processing of the per-region foreground scores that the functional maps produce."""
