import asyncio
import contextlib
import hashlib
import http.server
import os
import socket
import ssl
import subprocess
import threading
import urllib.request
from pathlib import Path

import aiohttp
import httpx
import redis
import requests

HERE = Path(__file__).parent
CERTIFICATE = str(HERE / "certificate.txt")


def outcome_of(client, *arguments):
    try:
        return client(*arguments)
    except OSError as error:
        return str(error)


def trusting():
    return ssl.create_default_context(cafile=CERTIFICATE)


def with_urllib(url):
    return urllib.request.urlopen(url, context=trusting() if "https" in url else None).read().decode()


def with_requests(url):
    return requests.get(url, verify=CERTIFICATE).text


def with_httpx(url):
    return httpx.get(url, verify=trusting()).text


def with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession() as session, session.get(url, ssl=trusting()) as response:
            return await response.text()

    return asyncio.run(get())


def with_program(name, *arguments):
    """A program copied from the test's machine, with its libraries."""
    folder = HERE / "programs"
    command = [next(folder.glob("ld-*")), "--library-path", folder, folder / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip()


def with_curl(url):
    return with_program("curl", "--silent", "--show-error", "--cacert", CERTIFICATE, url)


def with_redis_py(name, port, password):
    return redis.Redis(name, port, password=password, retry=None).echo("through").decode()


def with_redis_cli(name, port, password):
    return with_program(
        "redis-cli", "-h", name, "-p", port, "-a", password, "--no-auth-warning", "echo", "through"
    )


def in_one_session(*urls):
    with requests.Session() as session:
        return [session.post(url, data=b"x" * 300_000).text for url in urls]


def round_trip(name, port, size):
    """Sends and reads at once, half-closes, and says whether the same bytes came back."""
    data = os.urandom(size)
    with socket.create_connection((name, port)) as connection:

        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        return connection.makefile("rb").read() == data


def many_at_once(name, port, count):
    async def exchange(number):
        reader, writer = await asyncio.open_connection(name, port)
        writer.write(b"%d" % number)
        writer.write_eof()
        return int(await reader.read())

    async def gather():
        return await asyncio.gather(*map(exchange, range(count)))

    return asyncio.run(gather())


def send_and_leave(name, port, size):
    data = os.urandom(size)
    with socket.create_connection((name, port)) as connection:
        connection.sendall(data)
    return hashlib.sha256(data).hexdigest()


def keep_connecting_in_a_thread(name, port):
    def keep_connecting():
        while True:
            with contextlib.suppress(OSError), socket.create_connection((name, port)):
                pass

    threading.Thread(target=keep_connecting).start()


def connect_and_crash(name, port):
    with socket.create_connection((name, port)):
        os._exit(1)


def abandon_a_download(name, port):
    global left_open
    left_open = socket.create_connection((name, port))
    left_open.sendall(bytes(2_000_000))
    return len(left_open.recv(1))


def own_server():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        client.sendall(b"mine")
        return server.accept()[0].recv(4).decode()


def own_website(client, name, by_proxy):
    """What a client gets from a server in the sandbox, and then from the same port once it is closed."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    def fetch():
        try:
            return globals()[client](f"http://{name}:{server.server_port}/mine.txt")
        except Exception as error:
            return f"failed: {error!r}"

    if by_proxy:
        del os.environ["no_proxy"], os.environ["NO_PROXY"]
    os.chdir("/tmp")
    Path("mine.txt").write_text("mine")
    with http.server.HTTPServer(("0.0.0.0", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        served = fetch()
        server.shutdown()
    return [served, fetch()]


def look_up_own_address():
    return outcome_of(socket.gethostbyaddr, "127.0.0.2")


def interfaces():
    """Those that are up. Some kernels put a tunnel device in every namespace."""
    flags = {path.parent.name: path.read_text() for path in Path("/sys/class/net").glob("*/flags")}
    return [name for _, name in socket.if_nameindex() if int(flags.get(name, "1"), 16) & 1]
