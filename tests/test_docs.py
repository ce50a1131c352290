"""Every Python block in the manual runs, and every link resolves.

A block that starts with `# some/file.py` is saved as that.
Blocks marked `py` need a Django project, so tests/jobs/slow/test_serving_django.py runs them.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.py)\n")
ANY_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
DOCS = ROOT / "docs"
INDEX = DOCS / "README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# These need servers or other packages, so tests/recipes and tests/serving/slow run them.
RUN_ELSEWHERE = {
    DOCS / "guides" / f"{guide}.md"
    for guide in ("django", "fastapi", "flask", "jupyter", "scikit-learn", "tqdm", "tutorial")
}
WITH_EXAMPLES = [
    page for page in PAGES if BLOCK.search(page.read_text()) and page not in RUN_ELSEWHERE
]


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return ANY_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    """The file and the anchor of each link within the project."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_resolves():
    broken = [
        f"{name_of(page)} links to {file}#{anchor}"
        for page in PAGES
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    assert set(DOCS.rglob("*.md")) - {file for file, _ in links_of(INDEX)} == {INDEX}


def test_every_page_that_the_code_names_exists():
    folders = "src", "tests", "benchmarks", "examples"
    files = [ROOT / "Makefile", *(file for each in folders for file in (ROOT / each).rglob("*.py"))]
    missing = [
        f"{name_of(file)} names {path}"
        for file in files
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())
        if not (ROOT / path).exists()
    ]
    assert missing == []


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_the_examples_run(page, tmp_path):
    for number, code in enumerate(BLOCK.findall(page.read_text())):
        named = FILE_NAME.match(code)
        file = tmp_path / (named[1] if named else f"example_{number}.py")
        file.parent.mkdir(exist_ok=True)
        file.write_text(code)
        result = subprocess.run(
            [sys.executable, file], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert (result.returncode, result.stderr) == (0, ""), code
