"""Telling this machine's own addresses from others, for the server and its client alike."""

import ipaddress

DEFAULT_SERVER = "http://127.0.0.1:8000"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
