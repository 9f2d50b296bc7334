"""The stores, behind one protocol. They keep records, and decide nothing."""
