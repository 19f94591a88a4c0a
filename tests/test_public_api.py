"""The public names, signatures and flags are pinned. Run this file to rewrite the pin after an addition."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import attrs
import click

import creche.agents
import creche.supervisor
from creche.supervisor import _cli
from creche.supervisor._policy import _options

PIN = Path(__file__).with_name("public_api.txt")


def public_modules():
    for package in (creche.agents, creche.supervisor):
        yield package
        for module in pkgutil.iter_modules(package.__path__):
            if not module.name.startswith("_"):
                yield importlib.import_module(f"{package.__name__}.{module.name}")


def signature(function):
    """Without annotations, which differ between Python versions."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, (str, int, float, tuple, type(None))):
            default = ...
        if not parameter.name.startswith("_") and parameter.name not in ("self", "supervisor"):
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature(value)}"
    elif inspect.isclass(value):
        bases = [base for base in value.__mro__ if base.__module__.startswith("creche")]
        made_by_users = attrs.has(value) or "__init__" in vars(value)
        made_by_users &= not re.search("(Session|Supervisor|Cluster)$", name)
        parents = "".join(f" < {base.__name__}" for base in bases[1:] if issubclass(base, Exception))
        yield f"class {name}{signature(value.__init__) if made_by_users else ''}{parents}"
        fields = attrs.fields_dict(value) if attrs.has(value) else {}
        for member in sorted({key for base in bases for key in vars(base) if key[0] != "_"} - set(fields)):
            yield from describe(f"{name}.{member}", inspect.getattr_static(value, member))
    else:
        yield name


def public_api():
    for module in public_modules():
        yield f"\n# {module.__name__}"
        for name in sorted(module.__all__):
            yield from describe(name, getattr(module, name))
    yield "\n# options"
    yield f"run: {', '.join(sorted(_options.RUN_OPTIONS))}"
    yield f"job: {', '.join(sorted(_options.JOB_OPTIONS - _options.RUN_OPTIONS))}"
    yield "\n# commands"
    for name, command in sorted(_cli.creche.commands.items()):
        words = [
            "/".join(each.opts) if isinstance(each, click.Option) else each.name.upper()
            for each in command.params
        ]
        yield f"creche {name} {' '.join(words)}"


def test_the_public_api_is_as_pinned():
    assert "\n".join(public_api()).strip().splitlines() == PIN.read_text().splitlines()


def test_the_reference_names_all_of_it():
    reference = (PIN.parent.parent / "docs/reference.md").read_text()
    modules = [module for module in public_modules() if not module.__name__.endswith(".events")]
    assert [
        name for module in modules for name in module.__all__ if not re.search(f"`{name}[`(]", reference)
    ] == []


def test_the_api_pages_cover_every_module():
    pages = "".join(page.read_text() for page in (PIN.parent.parent / "docs/api").glob("*.rst"))
    uncovered = {module.__name__ for module in public_modules()} - set(re.findall("automodule:: (.+)", pages))
    assert uncovered == {"creche.agents.providers"}  # Its one name is in creche.agents too.


def test_importing_is_silent_and_loads_no_extra(tmp_path):
    program = (
        "import sys, threading, creche.agents; assert 'creche.supervisor' not in sys.modules\n"
        "import creche.supervisor; assert threading.active_count() == 1\n"
        "extras = {'mcp', 'opentelemetry', 'psycopg', 'temporalio', 'numpy', 'langchain_core'}\n"
        "print(*extras & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, "\n", "", [])


if __name__ == "__main__":
    PIN.write_text("\n".join(public_api()).strip() + "\n")
