"""An ordinary pydantic-ai AG-UI backend on its test model. It prints its port, then serves loopback."""

import socket

import uvicorn
from ag_ui.core import EventType, StateSnapshotEvent
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, RunContext, ToolReturn
from pydantic_ai.models.test import TestModel
from pydantic_ai.ui import StateDeps
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


class Account(BaseModel):
    balance: int = 0


agent = Agent(TestModel(), deps_type=StateDeps[Account], output_type=[str, DeferredToolRequests])


@agent.tool_plain
def get_price() -> int:
    return 5


@agent.tool(requires_approval=True)
def refund_order(context: RunContext[StateDeps[Account]]) -> ToolReturn:
    context.deps.state.balance += 5
    event = StateSnapshotEvent(type=EventType.STATE_SNAPSHOT, snapshot=context.deps.state.model_dump())
    return ToolReturn(return_value="refunded", metadata=[event])


async def run_agent(request: Request) -> Response:
    return await AGUIAdapter.dispatch_request(request, agent=agent, deps=StateDeps(Account()))


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
app = Starlette(routes=[Route("/", run_agent, methods=["POST"])])
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])
