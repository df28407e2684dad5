"""The commands and their flags."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from modelshelf_sidecar.config.options import GATEWAY_OPTIONS, OPTIONS, Option
from modelshelf_sidecar.contract.addresses import DEFAULT_ADDRESS

from . import _commands, _publish
from ._check import check
from ._gateway import GATEWAY_ADDRESS, gateway
from ._simulate import simulate


class _OneRepository(Action):
    """A later flag beats an earlier one, but a second --models is meant to add to the first."""

    def __call__(self, parser: ArgumentParser, into: Namespace, value: Any, _: Any = None) -> None:
        if into.models is not None:
            parser.error("--models takes one repository: add other models with --model NAME=URI")
        into.models = value


def _add_json_flag(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _add_source_flags(command: ArgumentParser, *keys: str) -> None:
    """For a command that reads a source itself."""
    for option in (option for option in OPTIONS if option.key in keys):
        command.add_argument(option.flag, metavar=option.metavar, help=option.help)
    for flag in ("--include", "--exclude"):
        command.add_argument(
            flag, metavar="PATTERN", action="append", default=[], help="as in the config file"
        )


def _add_settings(command: ArgumentParser, options: Iterable[Option]) -> None:
    command.epilog = (
        "Each flag is also a variable (MODELSHELF_DISK_BUDGET) and a key (disk_budget)."
    )
    command.add_argument("--config", metavar="FILE", help="a YAML file of these settings")
    for option in options:
        once = _OneRepository if option.key == "models" else "store"
        how: dict[str, Any] = {"action": "store_const", "const": "true"}
        if option.metavar:
            how = {"action": "append" if option.repeated else once, "metavar": option.metavar}
        command.add_argument(option.flag, help=option.help.replace("%", "%%"), **how)


def _add_publishing(
    publish: ArgumentParser, promote: ArgumentParser, rollback: ArgumentParser
) -> None:
    publish.add_argument("path", metavar="PATH", help="a model's folder, or its one file")
    for command in publish, promote, rollback:
        command.add_argument("model", metavar="MODEL_URI", help="such as s3://bucket/models/churn")
        _add_json_flag(command)
    publish.add_argument(
        "--no-promote", dest="promote", action="store_false", help="serve it only when asked for"
    )
    publish.add_argument("--loader", metavar="MODULE:FUNCTION", help="as for check; it is not run")
    promote.add_argument("version", metavar="VERSION", help="a number, or a label")
    promote.add_argument("--label", metavar="NAME", default="latest", help="(default: latest)")


def build_parser() -> ArgumentParser:
    # No abbreviations: each would be a flag to support for good, and to clash with later ones.
    parser = ArgumentParser(
        "modelshelf",
        description="Keeps models from a bucket on disk, within a hard budget.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("modelshelf"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Namespace], None]) -> ArgumentParser:
        added = commands.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        added.set_defaults(run=run)
        return added

    def client_command(run: Callable[[Namespace], None], model: str = "") -> ArgumentParser:
        added = command(run)
        if model:
            added.add_argument("model", metavar=model)
        added.add_argument(
            "--sidecar", metavar="URL", help=f"or MODELSHELF_SIDECAR (default: {DEFAULT_ADDRESS})"
        )
        added.add_argument("--token-file", metavar="FILE", help="or MODELSHELF_TOKEN_FILE")
        _add_json_flag(added)
        return added

    _add_settings(command(_commands.serve), OPTIONS)
    shared = (replace(o, help=o.help.replace(DEFAULT_ADDRESS, GATEWAY_ADDRESS)) for o in OPTIONS)
    _add_settings(command(gateway), (*GATEWAY_OPTIONS, *shared))
    pull = client_command(_commands.pull, "NAME[:VERSION]|SOURCE")
    pull.add_argument("--to", metavar="DIR", help="for a plain copy of SOURCE, with no sidecar")
    _add_source_flags(pull, "ready_file")
    client_command(_commands.ls).add_argument(
        "--all", action="store_true", help="every model at the source, not only those seen so far"
    )
    client_command(_commands.stats)
    client_command(_commands.evict, "NAME[:VERSION]")
    refreshing = client_command(_commands.refresh)
    which = refreshing.add_mutually_exclusive_group(required=True)
    which.add_argument("model", metavar="NAME", nargs="?")
    which.add_argument("--all", action="store_true", help="every model that is on this machine")
    refreshing.add_argument(
        "--wait", action="store_true", help="return only once every predictor has swapped"
    )
    client_command(_commands.verify).add_argument(
        "model", metavar="NAME", nargs="?", help="one model (default: all that are here)"
    )
    for run in (_commands.status, _commands.pin, _commands.unpin, _commands.remove):
        client_command(run, "NAME")
    client_command(_commands.add, "NAME=URI")
    checking = command(check)
    checking.add_argument("source", metavar="URI", help="a repository, or one model")
    _add_source_flags(checking, "name_depth", "ready_file")
    checking.add_argument(
        "--trust-code", action="store_const", const="yes", help="as you would give to the gateway"
    )
    checking.add_argument("--loader", metavar="MODULE:FUNCTION", help="the same; it is not run")
    _add_json_flag(checking)
    _add_publishing(*map(command, (_publish.publish, _publish.promote, _publish.rollback)))
    sizing = command(simulate)
    sizing.add_argument(
        "trace", metavar="TRACE", help="a CSV file of time,model,bytes, or its gzip"
    )
    sizing.add_argument(
        "--disk-budget",
        metavar="SIZE",
        action="append",
        help="of each replica; repeat it, or write 20GB,40GB (default: a range of sizes)",
    )
    sizing.add_argument(
        "--replicas", metavar="N", type=int, default=1, help="to route requests among, by name"
    )
    _add_json_flag(sizing)
    return parser
