"""Brings the README and CONTRIBUTING.md into the site. The README's links give the order of the pages."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FROM_THE_ROOT = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_config(config):
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text())
    last_mentions = reversed(dict.fromkeys(reversed(linked)))  # which are those of its table of pages
    others = sorted(page.name for page in ROOT.glob("docs/*.md"))
    config.nav = [{"Home": "index.md"}, *dict.fromkeys([*last_mentions, *others]), "contributing.md"]


def on_files(files, config):
    for name, page in FROM_THE_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text().replace("](docs/", "](")))


def on_page_markdown(markdown, **_):
    for name, page in FROM_THE_ROOT.items():
        markdown = re.sub(rf"\]\((\.\./)?{name}", f"]({page}", markdown)
    return markdown
