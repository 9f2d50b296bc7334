"""What `check_http` adds to the engine: a server, the caller's fake, and a count of commits."""
