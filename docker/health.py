"""The image's health check. A container that serves is healthy once /health answers; any other has nothing to ask."""

import http.client
import sys

import psutil

for process in psutil.process_iter(["cmdline"]):
    line = process.info["cmdline"] or []
    if "serve" in line[1:4] and any(word.endswith("h3run") for word in line[:3]):
        for listener in process.net_connections():
            if listener.status == psutil.CONN_LISTEN:
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.laddr.ip, listener.laddr.ip)
                connection = http.client.HTTPConnection(host, listener.laddr.port, timeout=4)
                connection.request("GET", "/health")
                sys.exit(connection.getresponse().status != 200)
        sys.exit("the server is not listening")
