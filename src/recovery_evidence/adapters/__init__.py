"""One module for each outside system: httpx, requests, aiohttp, playwright and process."""

__all__: list[str] = []
