"""A multipart form goes to a pod of the model that it names, as a JSON request does."""

from collections.abc import Callable

import pytest

from support import Front
from support.fakes.scripted_server import Scripted

MODELS = ["speech-en", "speech-de"]
FILE = 'name="file"; filename="a.wav"'
# The parts of a form for one model. `other` is the other pod's.
FORMS: dict[str, Callable[[bytes, bytes], list[tuple[str, bytes]]]] = {
    "the model first": lambda model, _: [('name="model"', model), (FILE, b"RIFF")],
    "the model after a large file": lambda model, _: [(FILE, bytes(range(256)) * 4096), ('name="model"', model)],
    "a name with no quotes": lambda model, _: [(FILE, b"RIFF"), ("name=model", model)],
    "a file that looks like the field": lambda model, other: [
        ('name="file"; filename="model"', other),
        ('name="prompt"', b'Content-Disposition: form-data; name="model"\r\n\r\n' + other),
        ('name="model"', model),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_reaches_its_model_unchanged(scripted: Callable[..., Scripted], front: Front, form: str) -> None:
    # As SGLang does, each answers under any name.
    engines = [scripted(lambda *_, name=name: (200, {"text": name}), "sglang", name) for name in MODELS]
    gateway = front(*engines)
    for at in (0, 0, 1, 1):
        parts = FORMS[form](MODELS[at].encode(), MODELS[1 - at].encode())
        body = b"".join(
            b"--cut\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (head.encode(), value)
            for head, value in parts
        )
        body += b"--cut--\r\n"
        headers = {"Content-Type": "multipart/form-data; boundary=" + ("cut", '"cut"')[at]}
        assert gateway.request("POST", "/v1/audio/transcriptions", body, headers).json() == {"text": MODELS[at]}
        assert engines[at].posts[-1] == {"form": body}
