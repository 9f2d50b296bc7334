"""One file for each library that we wrap. None of them imports its library."""
