"""A TCP proxy between the tests' own ranks, which delays, corrupts or replays what it forwards."""

import argparse
import contextlib
import queue
import socket
import threading
import time

# Linux's default limit on a send buffer, and so on a connection's unacknowledged bytes.
WINDOW_BYTES = 4 << 20
BLOCK_BYTES = 256 << 10


def start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def read_blocks(source, blocks, options):
    """Queues each block with its delivery time. It counts against the window for a round trip."""
    unacknowledged, unacknowledged_bytes = queue.SimpleQueue(), 0
    with contextlib.suppress(OSError):
        while block := source.recv(BLOCK_BYTES):
            now = time.monotonic()
            blocks.put((now + options.delay, block))
            unacknowledged.put((now + 2 * options.delay, len(block)))
            unacknowledged_bytes += len(block)
            while unacknowledged_bytes >= WINDOW_BYTES:
                acknowledged_at, size = unacknowledged.get()
                time.sleep(max(acknowledged_at - time.monotonic(), 0))
                unacknowledged_bytes -= size
    blocks.put((time.monotonic() + options.delay, b""))


def forward_stream(source, destination, options, is_request):
    blocks = queue.Queue(64)
    start_thread(read_blocks, source, blocks, options)
    offset, recording = 0, b""
    with contextlib.suppress(OSError):
        while True:
            deliver_at, block = blocks.get()
            if (remaining := deliver_at - time.monotonic()) > 0:
                time.sleep(remaining)
            if not block:
                break
            if is_request and 0 <= (index := options.flip_offset - offset) < len(block):
                block = block[:index] + bytes([block[index] ^ 1]) + block[index + 1 :]
            destination.sendall(block)
            offset += len(block)
            if is_request and options.replay and len(recording) < 200:  # Up to the ClientHello.
                recording += block
                if len(recording) >= 200:
                    replay_requests(recording, options)
        destination.shutdown(socket.SHUT_WR)


def replay_requests(recording, options):
    with socket.create_connection((options.target, options.port)) as connection:
        connection.sendall(recording)
        while connection.recv(BLOCK_BYTES):
            pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("target")
    parser.add_argument("port", type=int)
    parser.add_argument("--delay", type=float, default=0, help="in seconds, for each direction")
    parser.add_argument("--flip-offset", type=int, default=-1, help="of the dialer's byte to alter")
    parser.add_argument("--replay", action="store_true", help="sends each handshake again")
    options = parser.parse_args()
    listener = socket.create_server((options.address, options.port))
    print("listening", flush=True)
    while True:
        client, _ = listener.accept()
        try:
            server = socket.create_connection((options.target, options.port))
        except OSError:
            client.close()
            continue
        for source, destination in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start_thread(forward_stream, source, destination, options, source is client)


if __name__ == "__main__":
    main()
