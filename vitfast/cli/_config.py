"""`--config FILE`: a command's options, from TOML, YAML or JSON."""

import argparse
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import yaml

_READERS: dict[str, Any] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", dest="options_file", metavar="FILE", help="options in TOML, YAML or JSON; flags win"
    )


class Parser(argparse.ArgumentParser):
    """Puts a file's options before the command line's, so that both are checked alike and the latter win."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        args = sys.argv[1:] if args is None else list(args)
        if any(action.dest == "options_file" for action in self._actions):
            finder = argparse.ArgumentParser(self.prog, add_help=False)
            add_config_option(finder)
            if path := finder.parse_known_args(args)[0].options_file:
                args = [*self._flags(Path(path)), f"--config={path}", *args]  # which ends a list of values
        return super().parse_known_args(args, namespace)

    def _flags(self, path: Path) -> list[str]:
        if (read := _READERS.get(path.suffix.lower())) is None:
            self.error(f"{path}: the name of a config file must end in {', '.join(_READERS)}")
        try:
            options = read(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, yaml.YAMLError) as error:
            self.error(f"{path}: {error}")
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
