"""The names that docs/browser.md leaves to its reader."""

from tests.support.browsers import loopback_options

SUPPLIES = {"CLIENT_OPTIONS": lambda start: loopback_options()}
