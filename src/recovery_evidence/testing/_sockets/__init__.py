"""The checks that run real code against real sockets. Start reading at `engine.py`."""
