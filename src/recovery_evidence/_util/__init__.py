"""Small helpers that every layer uses. None of them knows the domain."""
