"""A TCP relay that stands in for a slow or broken link."""

import asyncio
import contextlib
import socket
import threading
import time

_PACKET = 8192  # Bytes; fewer on a link that would take over 10 ms for them.


class Relay:
    """Forwards to a port on loopback. All connections share one rate in each direction, a packet at a time."""

    def __init__(self, port: int, host: str = "127.0.0.1", mbits: float = 10_000, delay: float = 0.0) -> None:
        self.frozen = False  # While true, nothing is forwarded and nothing is closed.
        self._target = port
        self._seconds_a_byte = 8 / (mbits * 1e6)
        self._delay = delay
        self._free_at = {"up": 0.0, "down": 0.0}
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._closed = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._join, sock=self._listener)
        await asyncio.to_thread(self._closed.wait)
        server.close()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._carry(reader, far_writer, "up"), self._carry(far_reader, writer, "down"))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: str) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        arriving = asyncio.create_task(self._deliver(in_flight, writer))
        with contextlib.suppress(OSError):
            while packet := await reader.read(min(_PACKET, int(0.01 / self._seconds_a_byte))):
                sent = max(time.monotonic(), self._free_at[direction]) + len(packet) * self._seconds_a_byte
                self._free_at[direction] = sent
                in_flight.put_nowait((sent + self._delay, packet))
                await asyncio.sleep(sent - time.monotonic() - 0.01)  # The link queues 10 ms, so it never runs dry.
        in_flight.put_nowait((0, b""))
        await arriving

    async def _deliver(self, in_flight: asyncio.Queue[tuple[float, bytes]], writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            while True:
                due, packet = await in_flight.get()
                await asyncio.sleep(due - time.monotonic())
                while self.frozen:
                    await asyncio.sleep(0.05)
                if not packet or writer.is_closing():
                    return
                writer.write(packet)
