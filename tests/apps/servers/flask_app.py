"""Keeps each user's page count in this process's memory, and signs the session cookie anew on every answer."""

import itertools
import os
import secrets
from collections.abc import Iterator

from flask import Flask, abort, session

POD = os.environ["POD"]
app = Flask(__name__)
# Every pod accepts the cookie, but only one has the user's state.
app.secret_key = "shared by the pods"
page_counts: dict[str, Iterator[int]] = {}


@app.get("/")
def front_page() -> str:
    return POD


@app.post("/login")
def login() -> str:
    session.permanent = True
    session["user"] = secrets.token_hex()
    page_counts[session["user"]] = itertools.count()
    return POD


@app.get("/page")
def page() -> str:
    session["pages"] = next(page_counts.get(session.get("user")) or abort(401))
    return POD


@app.post("/logout")
def logout() -> str:
    if page_counts.pop(session.get("user"), None) is None:
        abort(401)
    session.clear()
    return POD
