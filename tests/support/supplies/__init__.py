"""For each page of the manual that needs them, the names that its code leaves to the reader."""
