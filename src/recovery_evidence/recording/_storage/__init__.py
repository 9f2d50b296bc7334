"""The stores, which keep records and decide nothing, and the recorder that calls them."""
