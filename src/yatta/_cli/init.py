"""`yatta init`: writes the receipts service into a folder."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

import click

_SCAFFOLD = Path(__file__).with_name("scaffold")
# The scaffold's files carry this suffix so that git, pip, pytest and mypy do not treat them as part
# of this package. It is removed when they are written.
_SUFFIX = ".template"


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a small receipts service into DIR. No file is ever overwritten."""
    files = {
        folder / template.relative_to(_SCAFFOLD).with_suffix(""): template
        for template in sorted(_SCAFFOLD.rglob(f"*{_SUFFIX}"))
    }
    if taken := [repr(str(file)) for file in files if os.path.lexists(file)]:
        raise click.ClickException(f"Nothing was written, because these exist: {', '.join(taken)}.")
    try:
        with ExitStack() as undo:
            for file, template in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as output:
                    undo.callback(file.unlink)
                    output.write(template.read_bytes())
            undo.pop_all()
    except OSError as error:
        raise click.ClickException(f"Nothing was written: {error}.") from None
    click.echo(f"Wrote {len(files)} files to {str(folder)!r}. Run `yatta serve` there.")
