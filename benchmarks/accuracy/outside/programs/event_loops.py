"""Workers and consumers on asyncio."""

import asyncio
import itertools
import threading
from subprocess import PIPE

import aiohttp
import redis.asyncio
from common import chosen, mark, page


async def cancelled_spawn():
    """It returns while a command is being started. The cancelled task then waits for pipes that never connect."""

    async def probe():
        child = await asyncio.create_subprocess_exec("date", stdout=PIPE)  # here: cancelled_spawn
        print(await child.communicate())

    for _ in range(30):
        await probe()
        await asyncio.sleep(0.2)
    last = asyncio.create_task(probe())
    await asyncio.sleep(0)
    mark()
    return last


async def uncancelled_thread():
    """A timeout cancels a wait, but not its thread, which the loop then joins as it shuts down."""

    def wait_for(stopped):
        stopped.wait()  # here: uncancelled_thread

    for number in range(31):
        stopped = threading.Event()
        if number < 30:
            asyncio.get_running_loop().call_later(0.2, stopped.set)
        try:
            await asyncio.wait_for(asyncio.to_thread(wait_for, stopped), 2)
            print("stopped", number)
        except TimeoutError:
            mark()


async def stuck_event():
    """The consumer of events awaits a call with no timeout, while more events queue up."""
    events = asyncio.Queue()

    async def receive():
        for number in itertools.count():
            events.put_nowait(number)
            await asyncio.sleep(0.3)

    async def consume():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            while True:
                async with session.get(page(await events.get())) as response:  # here: stuck_event
                    print(len(await response.read()))

    await asyncio.gather(receive(), consume())


async def channel():
    """Healthy. It prints the messages of a channel, whose sender has no more for now."""
    reader, _writer = await asyncio.open_connection("127.0.0.1", 8200)
    mark()
    while message := await reader.readline():
        print(message)


async def topics():
    """Healthy. It iterates over the messages of two topics, which have none."""
    async with redis.asyncio.Redis(host="127.0.0.1", socket_timeout=None).pubsub() as consumer:
        await consumer.subscribe("orders", "refunds")
        mark()
        async for message in consumer.listen():
            print(message)


async def acknowledger():
    """Healthy. One task reads a broker's messages into a queue. Another acknowledges each, and awaits the next."""
    reader, writer = await asyncio.open_connection("127.0.0.1", 8200)
    inbox = asyncio.Queue()

    async def receive():
        async for line in reader:
            await inbox.put(line)

    async def messages():
        while True:
            yield await inbox.get()

    async with asyncio.TaskGroup() as group:
        group.create_task(receive())
        mark()
        async for message in messages():
            writer.write(b"done " + message)
            await writer.drain()


main = chosen(globals())
asyncio.run(main())  # here: cancelled_spawn, uncancelled_thread
