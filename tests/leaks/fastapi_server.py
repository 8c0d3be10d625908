"""An ordinary FastAPI server: `fastapi_server.py PORT def|async SECONDS_A_TOKEN [labels]`.

It keeps nothing, unless `labels` makes it give each path that it is asked for a Prometheus series.
"""

import asyncio
import sys
import time

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from prometheus_client import Histogram
from pydantic import BaseModel, Field

port, style, pause = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
app = FastAPI()


class Chat(BaseModel):
    model: str
    messages: list[dict]
    max_tokens: int = Field(16, le=4096)
    temperature: float = Field(1, ge=0)
    stream: bool = False


def tokens(chat):
    for _ in range(chat.max_tokens):
        time.sleep(pause)
        yield "data: {}\n\n"


async def tokens_async(chat):
    for _ in range(chat.max_tokens):
        await asyncio.sleep(pause)
        yield "data: {}\n\n"


def complete(chat: Chat):
    if chat.model != "m":
        raise HTTPException(404)
    return StreamingResponse(tokens(chat)) if chat.stream else {"text": "".join(tokens(chat))}


async def complete_async(chat: Chat):
    if chat.model != "m":
        raise HTTPException(404)
    if chat.stream:
        return StreamingResponse(tokens_async(chat))
    return {"text": "".join([token async for token in tokens_async(chat)])}


app.post("/v1/chat/completions")({"def": complete, "async": complete_async}[style])
app.get("/v1/models")(lambda: {"data": [{"id": "m"}]})

if "labels" in sys.argv:
    LATENCY = Histogram("latency", "Seconds", ["path"])

    @app.middleware("http")
    async def measure(request, call_next):
        with LATENCY.labels(request.url.path).time():
            return await call_next(request)


uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")
