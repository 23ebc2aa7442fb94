import os

from celery import Celery
from work import work

app = Celery("with_celery", broker=f"redis://127.0.0.1:{os.environ['PORT']}")


@app.task(name="resize")
def resize(kind):
    work(kind)
