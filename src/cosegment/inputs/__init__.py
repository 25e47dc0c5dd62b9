"""Conversion of the user's options, images, annotations and corrections into a job."""
