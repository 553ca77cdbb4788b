"""The wheel, in a fresh environment. `test_real_engines.py` has it wrap real vLLM."""

import os
import signal
import subprocess
import tomllib
from pathlib import Path

import openai
import pytest

from conftest import Front, Serve, Start, Wrap
from support import BIN, REAL_MODEL, ROOT, Server, fake_vllm, holder
from support.engines import LONG, Answer, assert_follows, assert_undisturbed
from support.wheels import Environment, build

pytestmark = pytest.mark.packaging

# As `vllm.plugins.load_general_plugins` does it. With no vLLM here, each call of the plug-in logs that it is off.
LOAD_PLUGINS = """
import importlib.metadata, os, sys
for register in {it.name: it.load() for it in importlib.metadata.entry_points(group="vllm.general_plugins")}.values():
    register()
if sys.argv[1:]:
    os.execv(sys.argv[1], sys.argv[1:])
"""
CALLED = "The lastword plug-in is off"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build(BIN, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def fresh(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Environment:
    environment = Environment(tmp_path_factory.mktemp("fresh"))
    environment.install(wheel)
    return environment


def test_a_stream_through_its_gateway_outlives_its_sim(fresh: Environment, serve: Serve, front: Front) -> None:
    pods = [serve(program=fresh.lastword, devices="sim:20ms", env={"PATH": str(fresh.bin)}) for _ in range(2)]
    gateway = front(*pods, program=fresh.lastword)
    body = {"prompt": "the last word", "max_tokens": 60, "seed": 7}
    answer = Answer(gateway, body)
    holder(pods).process.kill()
    assert_undisturbed(answer, gateway, body)
    # Nothing stands between the process that was started and the program.
    assert Path(f"/proc/{gateway.process.pid}/exe").samefile(fresh.lastword)
    gateway.process.terminate()
    assert gateway.wait_exit() == 0


def test_its_wrap_continues_a_stream_whose_engine_is_killed(fresh: Environment, wrap: Wrap) -> None:
    server = wrap(fake_vllm("--plugin=on"), program=fresh.lastword)
    answer = Answer(server, LONG)
    os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
    assert_follows(answer)
    assert server.metric("lastword_worker_restarts_total") == 1


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--dialect=other"], 1)])
def test_its_check_needs_only_the_url_of_an_engine(
    fresh: Environment, start: Start, flags: list[str], status: int
) -> None:
    engine = start(fake_vllm("--step=0", "--api-key=key", *flags))
    line = [fresh.bin / "lastword-check", f"--url=http://{engine.api}/v1/"]
    done = subprocess.run(line, env={"OPENAI_API_KEY": "key"}, capture_output=True, text=True, cwd="/")
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    assert ("vllm promises continue." if status == 0 else "openai promises replay.") in done.stdout
    assert "\ntool call: " in done.stdout
    assert "--api-key" in subprocess.run(line, env={}, capture_output=True, text=True).stderr


def test_its_client_continues_a_stream_whose_server_is_killed(fresh: Environment, serve: Serve) -> None:
    first, second = serve(program=fresh.lastword, devices="sim:50ms"), serve(program=fresh.lastword)
    line = [fresh.bin / "python", ROOT / "examples/resume.py", *(f"http://{it.api}/v1" for it in (first, second))]
    # The user's own OpenAI SDK.
    env = {"PYTHONPATH": str(Path(openai.__file__).parent.parent)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=env) as example:
        begun = example.stdout.read(10)
        first.process.kill()
        assert len((begun + example.stdout.read()).split()) == 400
    assert example.returncode == 0


@pytest.mark.parametrize(("env", "calls"), [({}, 1), ({"LASTWORD_NO_PLUGIN": "true"}, 0)])
def test_a_bare_vllm_loads_the_plug_in_unless_told_not_to(fresh: Environment, env: dict[str, str], calls: int) -> None:
    done = subprocess.run([fresh.bin / "python", "-c", LOAD_PLUGINS], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count(CALLED)) == (0, calls)


@pytest.mark.parametrize(("no_plugin", "calls"), [(None, 1), (True, 0)])
def test_under_wrap_the_plug_in_is_loaded_once_or_as_asked_not_at_all(
    fresh: Environment, wrap: Wrap, no_plugin: bool | None, calls: int
) -> None:
    command = [fresh.bin / "python", "-c", LOAD_PLUGINS, *fake_vllm()]
    server = wrap(command, program=fresh.lastword, no_plugin=no_plugin)
    server.process.terminate()
    assert server.wait_exit() == 0
    assert "".join(server.lines).count(CALLED) == calls


def test_a_real_model_is_refused_with_the_name_of_what_is_missing(fresh: Environment) -> None:
    with Server(program=fresh.lastword, model=REAL_MODEL, devices="cpu") as server:
        assert server.wait_exit() == 1
        (error,) = (line["message"] for line in server.logs() if line["level"] == "ERROR")
    assert "no lastword-worker" in error


def test_it_leaves_the_folders_of_the_separate_packages_free(fresh: Environment) -> None:
    for package in ("lastword_client", "lastword_sglang", "lastword_vllm"):
        found = Path(fresh.python(f"import importlib.util as u; print(u.find_spec({package!r}).origin)"))
        assert found.is_relative_to(fresh.site_packages)
        assert not (fresh.site_packages / package).exists()


def test_its_extra_asks_for_what_the_client_does() -> None:
    ours, client = (tomllib.loads((ROOT / it / "pyproject.toml").read_text())["project"] for it in ("wheel", "client"))
    assert ours["optional-dependencies"]["client"] == client["dependencies"]


def test_programs_that_need_this_machines_libraries_get_no_portable_tag(tmp_path: Path) -> None:
    for name in ("lastword", "lastword-sim"):
        (tmp_path / name).symlink_to("/bin/bash")
    assert build(tmp_path, tmp_path).name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
