"""How an attempt sees what it sends, whoever made the client.

`wrapping.py` puts the wrappers of `libraries/` on other libraries' classes. A wrapper finds the
attempt (`places.py`), and describes the request to an `Exchange`, which makes a `Hop` per send.
The attempt's `Ledger` refuses a hop that could act twice, and checks the attempt's end.
"""
