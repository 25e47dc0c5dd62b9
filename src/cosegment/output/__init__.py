"""Conversion of a job's results into the output directory, the report and terminal output."""
