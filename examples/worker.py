"""An agent worker on the plain `websockets` package. It reverses each message, and resumes after a disconnect.

pip install websockets
HAIP_TOKEN=$(haip token --role agent) python3 examples/worker.py
haip chat --agent mirror
"""

import asyncio
import json
import os
import re
import sys
import time
import uuid
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidMessage

URL = re.sub("^http", "ws", os.environ.get("HAIP_URL", "ws://127.0.0.1:8080"))
# The gateway omits the data types that are not listed here.
HELLO = {
    "haip_version": "1.1.2",
    "accept_major": [1],
    "accept_events": ["HAI", "PING", "PONG", "ERROR", "FLOW_UPDATE", "MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"],
}
PART_LENGTH = 4096

type Json = dict[str, Any]


class Session:
    """One conversation. Each direction has its own seq, which continues across sockets."""

    def __init__(self, socket: ClientConnection, name: str) -> None:
        self.socket, self.name = socket, name
        self.sent = self.received = 0
        self.unacked: dict[int, str] = {}  # Sent frames that have no ack yet, by seq.
        self.out_of_order: dict[int, Json] = {}  # Received frames that are behind a gap, by seq.
        self.send_queue: list[str] = []
        self.prompts: dict[str, list[str]] = {}
        self.is_resuming = False

    def send(self, kind: str, payload: Json, channel: str = "SYSTEM", **envelope: str) -> None:
        self.sent += 1
        envelope.update(id=str(uuid.uuid4()), session=self.name, seq=str(self.sent), ts=str(int(time.time() * 1000)))
        self.unacked[self.sent] = json.dumps({**envelope, "channel": channel, "type": kind, "payload": payload})
        self.send_queue.append(self.unacked[self.sent])

    async def flush(self) -> None:
        texts, self.send_queue = self.send_queue, []
        for text in texts:
            await self.socket.send(text)

    def resume(self, socket: ClientConnection) -> None:
        self.socket, self.out_of_order, self.is_resuming = socket, {}, True
        self.send("HAI", {**HELLO, "last_rx_seq": str(self.received)})

    def receive(self, frame: Json) -> None:
        for seq in [seq for seq in self.unacked if seq <= int(frame.get("ack", 0))]:
            del self.unacked[seq]
        if frame["type"] == "HAI" and self.is_resuming:
            self.is_resuming = False
            self.send_queue += [
                text for seq, text in self.unacked.items() if seq > int(frame["payload"]["last_rx_seq"])
            ]
        if int(frame["seq"]) > self.received:
            self.out_of_order[int(frame["seq"])] = frame
        while self.received + 1 in self.out_of_order:
            self.received += 1
            self.handle_frame(self.out_of_order.pop(self.received))

    def handle_frame(self, frame: Json) -> None:
        kind, payload = frame["type"], frame["payload"]
        if kind == "PING":
            self.send("PONG", payload)
        elif kind == "ERROR":
            print(payload["code"], payload["message"], file=sys.stderr)
        elif kind in ("MESSAGE_START", "MESSAGE_PART"):
            self.prompts.setdefault(payload["message_id"], []).append(payload.get("text") or "")
        elif kind == "MESSAGE_END" and payload["message_id"] in self.prompts:
            # A character can be split between two parts. A round trip through UTF-16 joins its surrogates.
            utf16 = "".join(self.prompts.pop(payload["message_id"])).encode("utf-16", "surrogatepass")
            self.send_answer(utf16.decode("utf-16", "replace")[::-1], frame.get("run_id") or str(uuid.uuid4()))

    def send_answer(self, text: str, run_id: str) -> None:
        message = {"message_id": str(uuid.uuid4())}
        self.send("RUN_STARTED", {}, run_id=run_id)  # Ignored if the client has opened the run.
        self.send("MESSAGE_START", message, "AGENT", run_id=run_id)
        for start in range(0, len(text), PART_LENGTH):
            self.send("MESSAGE_PART", {**message, "text": text[start : start + PART_LENGTH]}, "AGENT", run_id=run_id)
        self.send("MESSAGE_END", message, "AGENT", run_id=run_id)
        self.send("RUN_FINISHED", {"status": "OK"}, run_id=run_id)


async def serve(socket: ClientConnection, sessions: dict[str, Session]) -> None:
    for session in sessions.values():
        session.resume(socket)
        await session.flush()
    async for text in socket:
        frame = json.loads(text)
        name = frame["session"]
        if frame["type"] == "ERROR" and frame["payload"]["code"] in ("SESSION_ENDED", "RESUME_FAILED"):
            sessions.pop(name, None)
        elif frame["type"] == "HAI" and name not in sessions:
            sessions[name] = Session(socket, name)
            sessions[name].send("HAI", HELLO)
        if name in sessions:
            sessions[name].receive(frame)
            await sessions[name].flush()


async def main() -> None:
    sessions, headers = {}, {"Authorization": "Bearer " + os.environ["HAIP_TOKEN"]}
    while True:
        try:
            async with connect(f"{URL}/haip/agent?name=mirror", additional_headers=headers, max_size=None) as socket:
                print("serving the agent mirror", flush=True)
                await serve(socket, sessions)
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code in (1008, 4002):
                sys.exit(f"the gateway refused: {closed.rcvd.reason}")
        except (OSError, InvalidMessage) as error:
            print(f"cannot reach the gateway: {error}", file=sys.stderr)
        await asyncio.sleep(0.5)


asyncio.run(main())
