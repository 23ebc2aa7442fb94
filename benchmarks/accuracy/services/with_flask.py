from flask import Flask
from work import work

app = Flask(__name__)


@app.get("/resize/<kind>")
def resize(kind):
    return work(kind)
