"""Construction of the task graph for image groups, videos and streamed inference."""
