"""What a workflow's function takes its steps with."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

import trio

from ...agents import Agent, ConfigError, Wait
from ...agents._agent import as_input
from ...agents._base import OutputT
from .._policy import JOB_OPTIONS, Job, JobOptions, given
from .._record import Result
from ._calls import Approving, Calling, Waiting
from ._children import Children
from ._pass import Pass

_T = TypeVar("_T")

_CHILD_OPTIONS = JOB_OPTIONS - {"rerun"}


class Flow:
    """Each method is a step, which is recorded under its `name`. In a later pass it gives the same again.

    Steps may run side by side in a Trio nursery. Each needs a name of its own.
    """

    def __init__(self, this_pass: Pass) -> None:
        self._pass = this_pass
        self._run = this_pass.run
        self._turns = trio.Lock()

    @property
    def session_id(self) -> str:
        return self._run.id

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._run.record.metadata

    @property
    def deps(self) -> Any:
        return self._run.session.deps

    async def run(
        self,
        name: str,
        agent: Agent[OutputT],
        input: Any,
        *,
        restarts: int = 0,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result[OutputT]:
        """Run a child session, of an agent or a workflow, and give its completed result.

        One that fails goes on from its record up to `restarts` times, and then `ChildFailed` is raised. After
        `timeout` seconds it is cancelled, and `TimeoutError` is. An input that is not text is given as JSON.
        """

        def children() -> Children:
            jobs, shared = [Job(as_input(input))], given(options, _CHILD_OPTIONS)
            return Children(
                self._run,
                name,
                agent,
                jobs,
                shared,
                is_map=False,
                tolerate=0,
                restarts=restarts,
                timeout=timeout,
            )

        return await self._pass.step(name, "run", children)

    async def map(
        self,
        name: str,
        agent: Agent[OutputT],
        inputs: Iterable[Any],
        *,
        tolerate: int = 0,
        restarts: int = 0,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> list[Result[OutputT]]:
        """As `run` for each of `inputs`, where one may be a `Job`. It gives all their results, in order.

        At one failure more than `tolerate`, the rest are cancelled and `ChildFailed` is raised. The inputs
        are recorded, so a later pass has the same children whatever it gives.
        """

        def children() -> Children:
            if isinstance(inputs, (str, bytes, Job, Mapping)) or not isinstance(inputs, Iterable):  # pyright: ignore[reportUnnecessaryIsInstance]
                raise ConfigError("it takes a list of inputs, and was given just one")
            jobs = [each if isinstance(each, Job) else Job(as_input(each)) for each in inputs]
            shared = given(options, _CHILD_OPTIONS - {"id"})
            return Children(
                self._run,
                name,
                agent,
                jobs,
                shared,
                is_map=True,
                tolerate=tolerate,
                restarts=restarts,
                timeout=timeout,
            )

        return await self._pass.step(name, "map", children)

    @overload
    async def call(self, name: str, function: Callable[..., Awaitable[_T]], /, **arguments: Any) -> _T: ...
    @overload
    async def call(self, name: str, function: Callable[..., _T], /, **arguments: Any) -> _T: ...
    async def call(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Call a tool or a plain function once, as a model's call is made, and give its value.

        JSON must hold the arguments and the value, which is typed by the function's annotation. If the call
        raises, is denied or has an unknown outcome, this raises `CallFailed`.
        """
        return await self._pass.step(
            name, "call", lambda: Calling(self._run, name, function, arguments, self._turns)
        )

    async def wait(
        self, name: str, *, signal: str | None = None, timeout: float | None = None, prompt: str | None = None
    ) -> Any:
        """The value of a signal, which is `name` unless given. After `timeout` it raises `TimeoutError`.

        `prompt` is a question for a person, and is shown wherever approvals are. If a review hook withholds
        the value, this raises `CallFailed`.
        """
        return await self._pass.step(
            name, "wait", lambda: Waiting(self._run, name, Wait(signal or name, timeout, prompt))
        )

    async def sleep(self, name: str, seconds: float) -> None:
        """Wait until `seconds` after the step was first reached."""
        await self._pass.step(name, "sleep", lambda: Waiting(self._run, name, Wait(timeout=seconds)))

    async def approve(self, name: str, reason: str, *, expires: float | None = None) -> None:
        """Wait for a person, who is shown `reason`. Raises `ApprovalDenied`, after `expires` seconds too.

        If a later pass gives another reason before a later step has begun, they are asked again.
        """
        await self._pass.step(name, "approve", lambda: Approving(self._run, name, reason, expires))
