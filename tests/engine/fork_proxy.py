"""`fork_proxy.py ADDRESS MODULE ...` stands for `python -m MODULE ...`. See fork_server.py."""

import json
import os
import signal
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)]).encode() + b"\n")
        for each in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(each, lambda number, _: server.send(bytes([number])))
        status = int(server.recv(16))
    sys.exit(status if status >= 0 else 128 - status)
