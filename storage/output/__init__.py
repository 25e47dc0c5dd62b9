"""The output directory: atomic writes, user corrections and the overlay video."""
