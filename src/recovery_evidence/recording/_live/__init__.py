"""The live attempt: its gate, what only its owner knows, nesting, and the retry predicate."""
