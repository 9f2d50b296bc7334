"""One decorator that gates a function, stores its result and reconciles its quarantines."""
