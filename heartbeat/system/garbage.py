"""Full garbage collections only when there is garbage to find.

Python runs one whenever many objects have outlived a few young collections, which every pass over the fleet
brings about. At 16,384 workers it stops the pings for over 100 ms and frees nothing.
"""

import asyncio
import gc
import sys
from collections import deque
from collections.abc import Callable

_CHECK_EVERY = 5.0
_CHECKS = 3  # Growth must last, or it is just a listing under way.
_GROWTH = 1.1
_GROWTH_IN_A_HANG = 3.0  # The reports of a hung job are larger, and a pause would come at the worst time.
_NEVER = 2**30


async def collect_on_growth(in_a_hang: Callable[[], bool] = bool) -> None:
    """Takes over the process's full collections until it is cancelled."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        recent: deque[int] = deque(maxlen=_CHECKS)
        live = sys.getallocatedblocks()
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            recent.append(sys.getallocatedblocks())
            # Python counts no blocks under another allocator; then there is no telling.
            if not live or min(recent) > live * (_GROWTH_IN_A_HANG if in_a_hang() else _GROWTH):
                gc.collect()
                live = sys.getallocatedblocks()
                recent.append(live)
    finally:
        gc.set_threshold(*thresholds)
