"""Fills the wheel: the programs in the folder that `WHEEL_PROGRAMS` names, and the Python packages."""

import os
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("lastword", "lastword-sim")
PLUGINS = ("plugin/lastword_files.py", "plugin/lastword_patches.py", "plugin/lastword_sglang", "plugin/lastword_vllm")
PACKAGES = ("client/lastword_client", "perf/lastword_check", *PLUGINS)
ARCHITECTURES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


class Contents(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not (folder := os.environ.get("WHEEL_PROGRAMS")):
            raise SystemExit("WHEEL_PROGRAMS does not name the folder of the programs: build with `./dev dist`")
        programs = [Path(folder, name) for name in PROGRAMS]
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(programs)}"
        # pip puts these on the path as they are. An entry point would leave Python between a signal and the program.
        build_data["shared_scripts"] = {str(program): program.name for program in programs}

        root = Path(self.root).parent
        build_data["shared_scripts"][str(root / "perf/engine_cuts.py")] = "lastword-check"
        build_data["extra_metadata"][str(root / "LICENSE")] = "LICENSE"
        for package in PACKAGES:
            build_data["force_include"][str(root / package)] = f"lastword_packages/{Path(package).name}"


def platform_tag(programs: list[Path]) -> str:
    """Static programs run on any Linux. Others need the builder's libraries, and the tag then promises nothing."""
    is_static = True
    for program in programs:
        with program.open("rb") as file:
            elf = ELFFile(file)
            architecture = ARCHITECTURES[elf["e_machine"]]
            if any(elf.iter_segments("PT_INTERP")):
                is_static = False
    return f"manylinux_2_17_{architecture}.musllinux_1_1_{architecture}" if is_static else f"linux_{architecture}"
