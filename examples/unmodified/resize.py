"""A plain pool of processes. While a file called `hang` exists, the task for image 3 waits for it to go."""

import os
import time
from concurrent.futures import ProcessPoolExecutor


def resize(image):
    while image == 3 and os.path.exists("hang"):
        time.sleep(1)
    time.sleep(0.1)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        while True:
            list(pool.map(resize, range(8)))
