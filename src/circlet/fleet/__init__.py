"""Federated fine-tuning: the two halves of a Flower app."""

import importlib.util

if importlib.util.find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "circlet.fleet needs Flower: pip install 'circlet[fleet]'", name="flwr"
    )

from circlet.fleet.client import client_app
from circlet.fleet.server import make_server_app, server_app

# `flwr run` reads this list from the source, to see that the apps exist.
__all__ = ["client_app", "make_server_app", "server_app"]
