"""Installs an environment.yml from conda-forge. Usage: conda_environment.py FILE FOLDER."""

import asyncio
import re
import sys
from pathlib import Path

import rattler  # type: ignore[import-not-found]  # install-toolchain provides it.


async def create(description: Path, folder: Path) -> None:
    dependencies = description.read_text().split("dependencies:")[1]
    records = await rattler.solve(
        ["conda-forge"],
        re.findall(r"^ +- (\S+)", dependencies, re.MULTILINE),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, folder)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
