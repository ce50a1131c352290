"""Every Python block in the manual runs. One that starts with `# some/file.py` is saved as that.

Blocks marked `py` need a Django project, so tests/jobs/slow/test_serving_django.py runs them.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.py)\n")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    # These need servers, so tests/recipes and tests/serving/slow run them.
    if BLOCK.search(page.read_text()) and page.name not in ("recipes.md", "tutorial.md")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
