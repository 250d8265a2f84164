"""Brings the pages at the root into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FROM_THE_ROOT = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def on_files(files, config):
    for name, page in FROM_THE_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text().replace("](docs/", "](")))


def on_page_markdown(markdown, **_):
    for name, page in FROM_THE_ROOT.items():
        markdown = re.sub(rf"\]\((\.\./)?{name}", f"]({page}", markdown)
    return markdown
