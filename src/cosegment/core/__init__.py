"""The bottom layer: errors, settings, stored names and other definitions that every package may import."""
