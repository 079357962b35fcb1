"""The manual's links lead somewhere, and the README leads to every page."""

import re
from pathlib import Path

import pytest

import rlguard

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/*.md"))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links_in(page):
    """Give the file and the anchor of each link within the project."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    links = set(links_in(page))
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors_in(path)] == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} <= {path for path, _ in links_in(ROOT / "README.md")}


def test_the_changelog_starts_with_this_version():
    newest = re.search(r"^## (.*)$", prose_of(ROOT / "CHANGELOG.md"), re.M)[1]
    assert newest == ("Unreleased" if "dev" in rlguard.__version__ else rlguard.__version__)
