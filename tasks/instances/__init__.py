"""Instance extraction, and interactive editing of masks and instances."""
