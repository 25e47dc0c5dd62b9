"""Access to local and remote file systems: paths, URLs, retries and the write log."""
