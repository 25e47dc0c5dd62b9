"""Export of masks as annotation datasets, cutouts and measurement tables."""
