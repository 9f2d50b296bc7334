"""The pure core: what is stored, every transition, and which steps are synced."""
