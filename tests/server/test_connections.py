"""The limits on connections and bodies, with a small app in this process, so that no deadline has to be waited out."""

import asyncio
import contextlib
import functools
import json
import socket

import pytest
from starlette.responses import Response, StreamingResponse

from relight.server.app import routed
from relight.server.http import body_budget, protocol
from relight.server.http.body import read_json
from relight.server.http.body_budget import CLAIM, Budgeted
from relight.server.http.connections import HttpServer
from relight.server.http.endpoint import Endpoint
from relight.server.http.listener import Listener
from relight.server.http.turnstile import PER_TURN, paced

KIB = 1 << 10
GET = b"GET /health HTTP/1.1\r\n\r\n"


def head(path, length=None):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\n{framing}\r\n\r\n".encode()


def text(size):
    return b'{"a": "'.ljust(size - 2, b"a") + b'"}'


def post(path, body):
    return head(path, len(body)) + body


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class Client:
    def __init__(self, reader, writer, connection):
        self.reader, self.writer, self.connection = reader, writer, connection

    async def status(self):
        lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        length = next(int(line.split(":")[1]) for line in lines if line.startswith("content-length"))
        self.content = await self.reader.readexactly(length)
        return int(lines[0].split()[1])

    async def send(self, data):
        """Returns once the server has read it."""
        self.writer.write(data)
        await self.writer.drain()
        own = self.connection.transport.get_extra_info("socket")
        with contextlib.suppress(OSError), socket.fromfd(own.fileno(), own.family, own.type) as peer:
            await until(lambda: not peer.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))

    def outlasts(self, seconds):
        for _ in range(seconds):
            self.connection.tick()
        return not self.connection.transport.is_closing()


class Site:
    def __init__(self, listener):
        self.port, self.clients = listener.getsockname()[1], []
        self.go_on, self.decoded, self.left = asyncio.Event(), 0, 0
        routes = [Endpoint("POST", f"/{name}", getattr(self, name), None) for name in ("read", "prepare", "run")]
        routes += [Endpoint("GET", f"/{name}", getattr(self, name), None) for name in ("health", "endless", "wait")]
        app = Budgeted(routed(routes))
        self.budget, self.http = app.budget, HttpServer(app, Listener(listener, None), 1000)
        self.http._clock.cancel()  # the tests are the clock

    async def health(self, request):
        return Response()

    async def read(self, request):
        return Response(str(len((await read_json(request))["a"])))

    async def prepare(self, request):
        await read_json(request)
        self.decoded += 1
        await self.go_on.wait()
        return Response()

    async def run(self, request):
        request.scope[CLAIM].prepared((await read_json(request)).get("tokens", 0))
        self.decoded += 1
        await self.go_on.wait()
        return Response()

    async def endless(self, request):
        async def pieces():
            while True:
                yield bytes(64 * KIB)
                await asyncio.sleep(0)

        return StreamingResponse(pieces())

    async def wait(self, request):
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.left += 1
        return Response()

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        def accepted():
            return [each for each in self.http._state.connections if each.client == writer.get_extra_info("sockname")]

        await until(accepted)
        self.clients.append(client := Client(reader, writer, accepted()[0]))
        client.writer.write(data)
        return client

    async def status(self, data):
        return await (await self.connect(data)).status()

    async def holds(self, size):
        await until(lambda: self.budget.used == size)


def with_site(test):
    """Whatever a test does, the budget must be whole again once its clients have left."""

    async def main(arguments):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            site = Site(listener)
            async with asyncio.timeout(60):
                await test(site=site, **arguments)
                site.go_on.set()
                for client in site.clients:
                    client.writer.transport.abort()
                await site.http.close()
            assert (site.budget.used, site.budget.used_by_small, site.budget.arriving) == (0, 0, {})

    @functools.wraps(test)
    def run(site, **arguments):
        asyncio.run(main(arguments))

    return run


@pytest.fixture
def site(monkeypatch):
    """Shrinks the budget. `with_site` makes the site itself, inside the loop."""
    for name, size in {"BUDGET_BYTES": 1000 * KIB, "SMALL_BYTES": 20 * KIB, "RESERVE_BYTES": 50 * KIB}.items():
        monkeypatch.setattr(body_budget, name, size)
    monkeypatch.setattr(body_budget, "STALLED_SECONDS", 1000)


@pytest.mark.parametrize("drip", [b"", b"a"])
@pytest.mark.parametrize("kept_alive", [False, True])
@with_site
async def test_half_a_header_is_closed_however_it_drips(site, kept_alive, drip):
    client = await site.connect(GET if kept_alive else b"")
    if kept_alive:
        assert await client.status() == 200
        assert client.outlasts(100)  # an idle one has the keep-alive's time
    await client.send(b"GET /health HTTP/1.1\r\nHo")
    for _ in range(protocol.HEAD_SECONDS):
        assert client.outlasts(1)
        await client.send(drip)
    assert not client.outlasts(1)


@pytest.mark.parametrize(
    "data",
    [
        b"GET /" + b"a" * 66 * KIB,
        b"GET /health HTTP/1.1\r\nA: " + b"a" * 66 * KIB,
        b"GET /health HTTP/1.1\r\nA: " + b"a" * 66 * KIB + b"\r\n\r\n",
        b"GET /health HTTP/1.1\r\n" + b"A: a\r\n" * 300,
        b"GET /health HTTP/1.1\r\n" + b"A: a\r\n" * 257 + b"\r\n",
        head("/read") + b"1\r\n{\r\n0\r\n" + b"A: a\r\n" * 300,
    ],
    ids=["url", "endless", "long", "endless lines", "many lines", "trailers"],
)
@with_site
async def test_too_large_a_head_is_a_431(site, data):
    assert await site.status(b"GET /health HTTP/1.1\r\nA: " + b"a" * 60 * KIB + b"\r\n\r\n") == 200
    client = await site.connect(data)
    assert await client.status() == 431
    assert "64 KiB" in json.loads(client.content)["error"]["message"]
    assert not client.outlasts(0)


@with_site
async def test_a_body_that_no_route_reads_is_dropped_within_a_deadline(site):
    whole = await site.connect(post("/nothing", text(5000 * KIB)) + GET)
    assert (await whole.status(), await whole.status()) == (404, 200)
    endless = await site.connect(head("/nothing", 1 << 40) + bytes(5 * KIB))
    assert await endless.status() == 404
    await endless.send(b"a")
    assert not endless.connection.cycle.body
    assert endless.outlasts(protocol.DISCARD_SECONDS)
    await endless.send(b"a")
    assert not endless.outlasts(1)


@with_site
async def test_a_request_may_take_any_time_but_its_reply_must_be_read(site):
    waiting = await site.connect()
    await waiting.send(b"GET /wait HTTP/1.1\r\n\r\n")
    assert waiting.outlasts(2 * protocol.UNREAD_SECONDS)
    client = await site.connect(b"GET /endless HTTP/1.1\r\n\r\n")
    for _ in range(3):
        await until(lambda: client.connection.flow.write_paused)
        assert client.outlasts(protocol.UNREAD_SECONDS - 1)
        await client.reader.readexactly(16 << 20)
        client.connection.tick()
    await until(lambda: client.connection.flow.write_paused)
    await until(lambda: not client.outlasts(protocol.UNREAD_SECONDS + 1))


@with_site
async def test_pipelined_requests_are_answered_up_to_a_limit_and_all_hear_of_a_disconnect(site):
    client = await site.connect(GET * protocol.MAX_PIPELINED)
    assert {await client.status() for _ in range(protocol.MAX_PIPELINED)} == {200}
    client = await site.connect(b"GET /wait HTTP/1.1\r\n\r\n" + GET * protocol.MAX_PIPELINED)
    assert await client.reader.read() == b""
    await until(lambda: site.left == 1)


@pytest.mark.parametrize("chunked", [False, True])
@with_site
async def test_bodies_share_a_budget_that_leaves_room_for_small_ones(site, chunked):
    body = text(1000 * KIB)
    opening = head("/read") + b"%x\r\n" % len(body) if chunked else head("/read", len(body))
    first = await site.connect(opening + body[:-1])
    await site.holds(len(body) - 1)
    second = await site.connect(opening + body[:-1])
    assert await second.status() == 429
    assert (await site.status(post("/read", text(10 * KIB))), await site.status(GET)) == (200, 200)
    first.writer.write(body[-1:] + b"\r\n0\r\n\r\n" * chunked)
    assert await first.status() == 200


@with_site
async def test_a_stalled_upload_gives_way_when_its_room_is_needed(site, monkeypatch):
    monkeypatch.setattr(body_budget, "STALLED_SECONDS", 0)
    stalled = await site.connect(post("/read", text(600 * KIB))[:-1])
    await site.holds(600 * KIB - 1)
    assert await site.status(post("/read", text(300 * KIB))) == 200
    await site.holds(600 * KIB - 1)
    assert await site.status(post("/read", text(600 * KIB))) == 200
    assert await stalled.status() == 429


@with_site
async def test_many_small_stalled_uploads_lock_nobody_out(site):
    for _ in range(120):
        await (await site.connect()).send(post("/read", text(10 * KIB))[:-1])
    assert await site.status(post("/read", text(15 * KIB))) == 200
    assert site.budget.used <= 1050 * KIB


@with_site
async def test_an_upload_may_take_any_time_while_it_keeps_coming(site, monkeypatch):
    body, stride = text(100 * KIB), body_budget.STRIDE_BYTES
    client = await site.connect(head("/read", len(body)) + body[:1])
    await site.holds(1)
    (claim,) = site.budget.arriving
    deadline = claim._deadline.when()
    await client.send(body[1:100])
    await site.holds(100)
    assert claim._deadline.when() == deadline
    await client.send(body[100 : 2 * stride])
    await site.holds(2 * stride)
    assert claim._deadline.when() > deadline
    monkeypatch.setattr(body_budget, "STRIDE_SECONDS", 0.01)
    client.writer.write(body[2 * stride : -1])
    assert await client.status() == 408
    assert not client.outlasts(0)


@pytest.mark.parametrize("value", [[0] * 10_000, "😀".ljust(150 * KIB)], ids=["values", "wide"])
@with_site
async def test_bodies_that_grow_when_decoded_take_turns(site, value):
    request = post("/prepare", json.dumps({"a": value}).encode())
    clients = [await site.connect(request) for _ in range(2)]
    await until(lambda: site.budget.lines[False].locked())
    assert await site.status(post("/read", text(KIB))) == 200
    assert site.decoded == 1
    site.go_on.set()
    assert [await client.status() for client in clients] == [200, 200]


@with_site
async def test_one_body_may_be_larger_than_the_budget_once_decoded(site):
    assert await site.status(post("/read", json.dumps({"a": [0] * 100_000}).encode())) == 200


@with_site
async def test_a_running_request_counts_for_what_its_prompt_does_not_explain(site):
    await site.connect(post("/run", json.dumps({"a": "a" * 900 * KIB, "tokens": 200_000}).encode()))
    await until(lambda: site.decoded == 1)
    assert site.budget.used == 0
    await site.connect(post("/run", text(900 * KIB)))
    await until(lambda: site.decoded == 2)
    assert await site.status(post("/read", text(900 * KIB))) == 429
    site.go_on.set()
    await site.holds(0)


def test_a_probe_passes_a_crowd_which_keeps_its_order():
    served = []

    async def app(scope, receive, send):
        served.append(scope["path"])

    async def main():
        gate = paced(app, exempt=["/health"])
        tasks = [asyncio.create_task(gate({"path": path}, None, None)) for path in [*range(100), "/health"]]
        await asyncio.sleep(0)
        tasks.pop(50).cancel()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert served.index("/health") == PER_TURN
    assert [each for each in served if each != "/health"] == [*range(50), *range(51, 100)]


def test_a_probe_passes_a_crowd_that_is_still_in_the_backlog():
    served = []

    async def app(scope, receive, send):
        served.append(scope["path"])
        await Response()(scope, receive, send)

    async def main():
        with contextlib.ExitStack() as stack:
            listening = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
            for request in [b"GET /work HTTP/1.1\r\n\r\n"] * 100 + [GET]:
                stack.enter_context(socket.create_connection(listening.getsockname())).sendall(request)
            server = HttpServer(paced(app, exempt=["/health"]), Listener(listening, None), 5)
            async with asyncio.timeout(60):
                while len(served) < 101:
                    await asyncio.sleep(0.01)
            await server.close()

    asyncio.run(main())
    assert served.index("/health") <= PER_TURN
