"""A WSGI application that embeds texts with all-MiniLM-L6-v2, which it downloads.

Needs `sentence-transformers` and `gunicorn`:

    gunicorn --chdir examples/serve --preload --workers 2 embeddings:application
    curl localhost:8000/embed --data '["A strop keeps a razor sharp.", "Yes."]'
    curl localhost:8000/status
"""

import gc
import json
import os

from sentence_transformers import SentenceTransformer

import strop

MOST_BYTES = 1 << 20
# Two sizes stand for all. Older versions of torch need a batch of one too.
REQUESTS = [["Two texts.", "Each has its own length."], ["Three", "more of", "them."], ["One."]]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
strop.compile(model, warmup=lambda: [model.encode(x) for x in REQUESTS], zero_padding=True)
gc.collect()
gc.freeze()  # A worker's collections would write to these pages, and so copy them.


def embed(environ):
    try:
        length = int(environ.get("CONTENT_LENGTH") or 0)
        if not 0 <= length <= MOST_BYTES:
            return "413 Content Too Large", {"error": f"send at most {MOST_BYTES} bytes"}
        texts = json.loads(environ["wsgi.input"].read(length))
    except ValueError:
        texts = None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return "400 Bad Request", {"error": "send a JSON list of strings"}
    return "200 OK", model.encode(texts).tolist()


def status(_environ):
    """Of the worker that answers. Its counts include the warm-up's calls."""
    report = strop.explain(model)
    fields = "engine_calls", "eager_calls", "eager_reasons", "captures", "cached_captures"
    return "200 OK", {"worker": os.getpid()} | {name: getattr(report, name) for name in fields}


ROUTES = {("POST", "/embed"): embed, ("GET", "/status"): status}


def application(environ, start_response):
    route = ROUTES.get((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
    code, answer = route(environ) if route else ("404 Not Found", {"error": "no such route"})
    body = json.dumps(answer).encode()
    start_response(code, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
