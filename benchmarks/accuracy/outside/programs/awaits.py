"""Scripts on asyncio that await locks, connections and other processes."""

import asyncio
import itertools
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from subprocess import PIPE
from urllib.request import urlretrieve

from common import UPSTREAM, chosen, mark


async def thread_lock():
    """A coroutine awaits while it holds a threads' lock. The next one blocks the loop on that lock."""
    guard = threading.Lock()

    async def trace(is_stale):
        with guard:  # here: thread_lock
            if is_stale:
                mark()
                await asyncio.sleep(0.1)
        await asyncio.sleep(0.2)

    for number in itertools.count():
        await asyncio.gather(trace(number == 30), trace(False))
        print(number)


async def unanswered_close():
    """After an error it says goodbye under a lock, and waits for an answer. Its pings wait for the lock."""
    reader, writer = await asyncio.open_connection("127.0.0.1", 8200)
    sending = asyncio.Lock()

    async def ping():
        while True:
            async with sending:
                writer.write(b"ping\n")
            await asyncio.sleep(5)

    pinger = asyncio.create_task(ping())
    while (event := await reader.readline()) != b"broken\n":
        print(event)
    mark()
    async with sending:
        writer.write(b"close\n")
        await reader.readuntil(b"closed\n")  # here: unanswered_close
    pinger.cancel()


async def pipe_left_open():
    """A hook has ended, but it has left a helper behind with its output."""
    for number in itertools.count():
        script = "echo checked" if number < 30 else "tail -f /dev/null & echo checked"
        hook = await asyncio.create_subprocess_shell(script, stdout=PIPE)
        if number == 30:
            mark()
        print(number, await hook.communicate())  # here: pipe_left_open
        await asyncio.sleep(0.2)


async def unreleased_responses():
    """It keeps some responses without reading them, until the session has no connection left."""
    import aiohttp

    kept, connector = [], aiohttp.TCPConnector(limit=2)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        for path in ["page"] * 25 + ["file"] * 3:
            if len(kept) == 2:
                mark()
            response = await session.get(f"{UPSTREAM}/{path}")  # here: unreleased_responses
            if path == "page":
                print(len(await response.read()))
            else:
                kept.append(response)
            await asyncio.sleep(0.2)


async def process_executor():
    """Healthy. It awaits a process of a pool, whose last call downloads for ten minutes."""
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(2) as pool:
        for path in ["page"] * 25 + ["file"]:
            if path == "file":
                mark()
            print(await loop.run_in_executor(pool, _download, path))


def _download(path):
    return urlretrieve(f"{UPSTREAM}/{path}", path)[0]


async def until_signal():
    """Healthy. It loads its settings, and then does nothing until a signal tells it to load them again."""
    reload = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    while True:
        for setting in range(25):
            print("applied", setting)
            await asyncio.sleep(0.2)
        mark()
        await reload.wait()
        reload.clear()


async def long_command():
    """Healthy. The last of its commands downloads for ten minutes, and prints nothing."""
    for path in ["page"] * 25 + ["file"]:
        curl = await asyncio.create_subprocess_exec("curl", "-sSO", f"{UPSTREAM}/{path}", stderr=PIPE)
        if path == "file":
            mark()
        print(path, await curl.communicate())


async def thread_feed():
    """Healthy. A thread reads a device, and hands each value to the loop. The values come to be 100 s apart."""
    loop, values = asyncio.get_running_loop(), asyncio.Queue()

    def read():
        for number in itertools.count():
            loop.call_soon_threadsafe(values.put_nowait, number)
            if number == 25:
                mark()
            time.sleep(0.2 if number < 25 else 100)

    loop.run_in_executor(None, read)
    while True:
        print(await values.get())


if __name__ == "__main__":
    asyncio.run(chosen(globals())())
