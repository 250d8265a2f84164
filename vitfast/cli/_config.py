"""`--config FILE`: a command's options, from TOML, YAML or JSON."""

import argparse
import sys
from pathlib import Path
from typing import Any, NoReturn

from vitfast.io import read_settings

_SYNTAXES = {".toml": "toml", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", dest="options_file", metavar="FILE", help="options in TOML, YAML or JSON; flags win"
    )


class Parser(argparse.ArgumentParser):
    """Puts a file's options before the command line's, so that both are checked alike and the latter win.

    A command also gets `command`, all its words, and `given`, the flag of each option that
    was not left to its default.
    """

    _given: dict[str, str]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        args = sys.argv[1:] if args is None else list(args)
        if any(action.dest == "options_file" for action in self._actions):
            finder = argparse.ArgumentParser(self.prog, add_help=False)
            add_config_option(finder)
            if path := finder.parse_known_args(args)[0].options_file:
                args = [*self._flags(Path(path)), f"--config={path}", *args]  # which ends a list of values
        self._given = {}
        namespace, rest = super().parse_known_args(args, namespace)
        if not hasattr(namespace, "given"):  # the innermost parser ends first
            namespace.command, namespace.given = [*self.prog.split(), *args], self._given
        return namespace, rest

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> object:
        if action.option_strings:
            self._given[action.dest] = "/".join(action.option_strings)
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        """One line, where argparse would bury it under the usage of every option."""
        self.exit(2, f"{self.prog}: {' '.join(message.split()):.500} (see --help)\n")

    def _flags(self, path: Path) -> list[str]:
        if (syntax := _SYNTAXES.get(path.suffix.lower())) is None:
            self.error(f"{path}: the name of a config file must end in {', '.join(_SYNTAXES)}")
        try:
            options = read_settings(path, syntax)
        except (OSError, ValueError) as error:
            self.error(str(error))
        if not isinstance(options, dict):
            self.error(f"{path}: expected option names, each with its value")
        flags = []
        for key, value in options.items():
            flag = "--" + str(key).strip().lower().replace("_", "-")
            if (action := self._option_string_actions.get(flag)) is None or flag == "--config":
                self.error(f"{path}: {key!r} is not an option of this command")
            if value is None:
                continue
            if action.nargs == 0:
                if not isinstance(value, bool):
                    self.error(f"{path}: {key} must be true or false, not {value!r}")
                flags += [flag] if value else [s for s in action.option_strings if s == f"--no-{flag[2:]}"]
            elif isinstance(value, list) and action.nargs is not None:
                flags += [flag, *map(str, value)]
            elif isinstance(value, (list, dict)):
                self.error(f"{path}: {key} takes one value, not {value!r}")
            else:
                flags.append(f"{flag}={value}")
        return flags
