"""Execution of task graphs: scheduling, workers, clusters and submitted runs."""
