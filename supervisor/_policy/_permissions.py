"""Permission hooks, and how their answers combine. Whatever goes wrong, the answer is no."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ...agents import ConfigError, Tool, ToolCall, ToolError
from ...agents._base import Hook, Object, call_hook, clean, describe, is_object, number, plain
from .._log import warn


@attrs.frozen(kw_only=True)
class PermissionRequest:
    """What a permission hook is asked about. The call's arguments are valid, with defaults filled in."""

    call: ToolCall
    session_id: str = ""
    metadata: Mapping[str, Any] = attrs.field(factory=Object)
    deps: Any = attrs.field(default=None, repr=False)


@attrs.frozen
class Allow:
    """Run the call: with `arguments` in place of the model's, if they are given."""

    arguments: Mapping[str, Any] | None = None


def _reason(reason: object) -> str:
    return clean(str(reason))


@attrs.frozen
class Deny:
    """Do not run the call. The model reads `reason`."""

    reason: str = attrs.field(default="", converter=_reason)


@attrs.frozen
class Ask:
    """Make the session wait until a person decides. They read `reason`."""

    reason: str = attrs.field(default="", converter=_reason)
    expires: float | None = attrs.field(default=None, validator=number())
    """Seconds after which it is denied, if nobody has answered."""


PermissionHook = Hook[PermissionRequest, Allow | Deny | Ask]


def _patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    patterns: tuple[Any, ...] = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"Rules takes tools' names or patterns, such as 'read_*', not {given!r}")
    return patterns


@attrs.frozen(kw_only=True)
class Rules:
    """A hook made of name patterns. Deny beats ask beats allow, and what none matches is denied."""

    allow: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    ask: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    deny: tuple[str, ...] = attrs.field(default=(), converter=_patterns)

    def __call__(self, request: PermissionRequest) -> Allow | Deny | Ask:
        name = request.call.name
        if not matches(name, self.deny):
            if matches(name, self.ask):
                return Ask(f"{name} needs approval")
            if matches(name, self.allow):
                return Allow()
        return Deny(f"the rules do not allow {name}")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


async def consult(
    hooks: Sequence[PermissionHook], tool: Tool, request: PermissionRequest
) -> tuple[Allow | Deny | Ask, Object]:
    """The hooks' joint answer, and the arguments that every one of them has seen or written.

    A denial beats a question, which beats leave. When a hook rewrites the arguments, those that have
    already answered are asked again.
    """
    arguments = with_defaults(tool, request.call.arguments)
    answers: dict[int, Allow | Ask] = {}
    for _ in range(len(hooks) * (len(hooks) + 1)):
        turn = next(index for index in range(len(hooks)) if index not in answers)
        shown = attrs.evolve(request, call=attrs.evolve(request.call, arguments=plain(arguments)))
        answer = await _ask(hooks[turn], shown)
        if isinstance(answer, Deny):
            return answer, arguments
        if isinstance(answer, Allow) and answer.arguments is not None:
            try:
                rewritten = with_defaults(tool, tool.check(plain(answer.arguments)))
            except (ToolError, TypeError, ValueError) as error:
                return Deny(f"a permission hook rewrote the arguments wrongly: {error}"), arguments
            if rewritten != arguments:
                arguments = rewritten
                answers.clear()
        answers[turn] = answer
        if len(answers) == len(hooks):
            return next((each for each in answers.values() if isinstance(each, Ask)), Allow()), arguments
    return Deny("the permission hooks keep rewriting each other's arguments"), arguments


def with_defaults(tool: Tool, arguments: Mapping[str, Any]) -> Object:
    """The arguments as the tool will have them."""
    fields: Object = tool.parameters["properties"]
    defaults = {name: it["default"] for name, it in fields.items() if is_object(it) and "default" in it}
    return {**arguments, **{name: value for name, value in defaults.items() if name not in arguments}}


async def _ask(hook: PermissionHook, request: PermissionRequest) -> Allow | Deny | Ask:
    try:
        answer: object = await call_hook(hook, request)
        if isinstance(answer, (Allow, Deny, Ask)):  # pyright: ignore[reportUnnecessaryIsInstance]
            return answer
        raise TypeError(f"a permission hook returns Allow(), Deny(reason) or Ask(reason), not {answer!r}")
    except Exception as error:
        warn("hook.failed", session_id=request.session_id, hook="permission", error=describe(error))
        return Deny("the permission check failed")
