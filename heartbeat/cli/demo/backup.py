"""The demo's unmodified program: a pool of two processes that copies files for ever. `run --auto` watches it."""

import fcntl
import time
from concurrent.futures import ProcessPoolExecutor


def copy(name: str) -> None:
    with open(f"{name}.data", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        time.sleep(0.15)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        while True:
            list(pool.map(copy, ["mail", "photos", "orders", "notes"]))
