"""Published chat templates and configs, against transformers. They are others' files, so they are not kept here."""

import json
import os
from pathlib import Path

import pytest
import transformers

from model.test_families import assert_equal_to_transformers, refusal, worker_logits
from support import ROOT, Json
from support.chats import CLEAN, UNTIDY, lost, on_the_wire
from support.fakes import checkpoints, scripted

PUBLISHED = Path(os.environ.get("PUBLISHED", ROOT.parent / "shared/published"))
pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"there is no {PUBLISHED}: set PUBLISHED")
# They write calls in a format of their own, or none, and a warning says so.
UNREAD = ("deepseek-ai-DeepSeek-R1", "deepseek-r1", "fireworks", "smollm3")
# firefunction's renders nothing without these, in transformers too.
VARIABLES = {"functions": "[]", "datetime": "today"}


def reference(tokenizer: transformers.PreTrainedTokenizerFast, chat: Json) -> str | None:
    """`None` if transformers refuses the chat."""
    options = {"add_generation_prompt": "continue_final_message" not in chat} | VARIABLES
    options |= chat.get("chat_template_kwargs", {})
    options |= {name: value for name, value in chat.items() if name not in ("messages", "chat_template_kwargs")}
    try:
        return tokenizer.apply_chat_template(chat["messages"], tokenize=False, **options)
    except Exception:
        return None


@pytest.mark.parametrize("source", sorted(PUBLISHED.glob("templates/*")), ids=lambda path: path.name)
def test_a_template_gives_transformers_text_and_takes_any_history(source: Path, tmp_path: Path) -> None:
    files = scripted.edited(scripted.files(None), "config.json", vocab_size=4096)
    files = scripted.edited(files, "tokenizer_config.json", bos_token="<|begin|>")
    for path in source.iterdir():
        files[path.name] = path.read_bytes()
    # The vocabulary here is not the model's own.
    files = scripted.edited(
        files, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", added_tokens_decoder={}
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(scripted.write(tmp_path, files))

    with scripted.tokenizing(tmp_path, default_chat_template_kwargs=json.dumps(VARIABLES)) as server:
        ours = {name: scripted.prompt_of(server, **on_the_wire(chat)) for name, chat in (CLEAN | UNTIDY).items()}
        warned = any("no known format" in line for line in server.lines)
    assert warned == source.name.startswith(UNREAD)
    assert {name: words for name, chat in (CLEAN | UNTIDY).items() if (words := lost(chat, ours[name]))} == {}
    # Where transformers refuses a chat or drops part of it, ours must differ.
    theirs = {
        name: text for name, chat in CLEAN.items() if (text := reference(tokenizer, chat)) and not lost(chat, text)
    }
    assert len(theirs) >= 4
    for name, text in theirs.items():
        assert ours[name] == text, name


def shrunk(config: Json) -> Json:
    """Keeps what decides the arithmetic: the heads' size, the positions, the biases and the norms."""
    heads = config["num_attention_heads"]
    head = config.get("head_dim") or (128 if config["model_type"] == "qwen3" else config["hidden_size"] // heads)
    group = min(heads // (config.get("num_key_value_heads") or heads), 4)
    small = checkpoints.TINY | {"num_attention_heads": 2 * group, "hidden_size": 2 * group * head, "pad_token_id": None}
    del small["max_position_embeddings"]
    return config | small | ({"layer_types": config["layer_types"][:2]} if "layer_types" in config else {})


@pytest.mark.parametrize("source", sorted(PUBLISHED.glob("configs/*.json")), ids=lambda path: path.stem)
def test_a_config_gives_transformers_logits_or_is_refused_by_name(source: Path, tmp_path: Path) -> None:
    config = json.loads(source.read_text())
    if config["model_type"] not in ("llama", "mistral", "qwen2", "qwen3") or "quantization_config" in config:
        error = refusal(scripted.write(tmp_path, scripted.files() | {"config.json": source.read_bytes()}))
        assert f'\\"{config["model_type"]}\\" is not supported' in error or "quantization_config is not" in error
        assert f"-- vllm serve {tmp_path}" in error
        return
    config = shrunk(config)
    checkpoints.generate(tmp_path, stored="float32", **config)
    # As it was published, and not as transformers would write it today.
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equal_to_transformers(worker_logits(tmp_path), tmp_path)
