"""Put on a worker's path: names under `.test` are loopback, and are never sent to a resolver."""

import socket

_getaddrinfo = socket.getaddrinfo


def getaddrinfo(name, *arguments, **options):
    return _getaddrinfo("127.0.0.1" if str(name).endswith(".test") else name, *arguments, **options)


socket.getaddrinfo = getaddrinfo
