import os

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from work import work

dramatiq.set_broker(RedisBroker(host="127.0.0.1", port=int(os.environ["PORT"])))


@dramatiq.actor(max_retries=0)
def resize(kind):
    work(kind)
