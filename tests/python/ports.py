"""A port for the tests that need a fixed one."""

import socket
import sys


def reserve_port():
    """Yields a free port. On Linux it stays bound, so that no other test is assigned it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":
            reservation.close()
        yield port
