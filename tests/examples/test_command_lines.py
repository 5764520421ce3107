"""The examples as users start them, on tiny checkpoints and on bad ones."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from examples import checkpoints, dit, language_model, llama, resnet
from tests.support.checks import assert_trees_close, normal

hub, safetensors, _ = map(
    pytest.importorskip, ("huggingface_hub", "safetensors.numpy", "tokenizers")
)

WORDS = ["?", "one", "two", "three"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
SHAPES = {
    "embed_tokens": (len(WORDS), 8),
    **{f"layers.0.self_attn.{name}_proj": (8, 8) for name in "qkvo"},
    **{f"layers.0.mlp.{name}_proj": (8, 8) for name in ("gate", "up", "down")},
    **{f"layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")},
    "norm": (8,),
}


def write_llama(folder, *, config=(), shapes=(), words=WORDS, files=()):
    tensors = {f"model.{k}.weight": normal(k, v) for k, v in (SHAPES | dict(shapes)).items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    texts = {
        "config.json": json.dumps(CONFIG | dict(config)),
        "tokenizer.json": json.dumps(tokenizer),
    }
    for name, text in (texts | dict(files)).items():
        (folder / name).write_text(text)
    return folder


def complaint(example, model):
    with pytest.raises(SystemExit) as caught:
        example.main(["--model", str(model)])
    return str(caught.value)


def test_llama_generates_and_learns(tmp_path, capfd):
    llama.main(["--model", str(write_llama(tmp_path)), "--prompt", "two one", "--tokens", "3"])
    text, *steps = capfd.readouterr().out.splitlines()
    assert text.startswith("two one")
    assert len(text.split()) == 5
    first, _, last = (float(line.split()[-1]) for line in steps)
    assert last < first


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"model_type": None}}, "must have model_type='llama'"),
        ({"config": {"hidden_act": "gelu"}}, "must have hidden_act='silu'"),
        ({"config": {"attention_bias": True}}, "must have attention_bias=False"),
        ({"config": {"hidden_size": None}}, "hidden_size"),
        ({"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}}, "`max_position_e"),
        ({"config": {"rope_scaling": {"rope_type": "spiral"}}}, "'spiral'"),
        ({"shapes": {"norm": (3,)}}, "shape (8,) in Flax's order, but the checkpoint has (3,)"),
        ({"shapes": {"layers.1.input_layernorm": (8,)}}, "no place for 1 of the checkpoint's"),
        ({"words": [*WORDS, "four"]}, "with its own tokenizer"),
        ({"files": {"config.json": "[1]"}}, "config.json is damaged"),
        ({"files": {"model.safetensors": "text"}}, "model.safetensors is damaged"),
        ({"files": {"tokenizer.json": "{"}}, "tokenizer.json is damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit(changes, message, tmp_path):
    assert message in complaint(llama, write_llama(tmp_path, **changes))


INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def in_shards(folder):
    tensors = safetensors.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    for shard in SHARDS:
        safetensors.save_file(
            {k: v for k, v in tensors.items() if places[k] == shard}, folder / shard
        )
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def test_shards_give_the_variables_of_one_file(tmp_path):
    _, expected = llama.load(write_llama(tmp_path))
    _, variables = llama.load(checkpoints.find(str(in_shards(tmp_path))))
    assert_trees_close(variables, expected, error=0)


def test_only_the_shards_are_downloaded(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    remote.mkdir(), cache.mkdir()
    wanted = {path.name for path in in_shards(write_llama(remote)).iterdir()}
    (remote / "consolidated.safetensors").write_text("another copy of the weights")

    def download(name, allow_patterns):
        for pattern in allow_patterns:
            for path in remote.glob(pattern):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert {
        path.name for path in checkpoints.find("a/name", ["tokenizer.json"]).iterdir()
    } == wanted


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (SHARDS[1], None, f"lacks {SHARDS[1]}"),
        (SHARDS[1], "text", f"{SHARDS[1]} is damaged"),
        (INDEX, "{}", f"{INDEX} is damaged"),
        (INDEX, '{"weight_map": {"a": "../b"}}', "files in its own folder"),
        (INDEX, json.dumps({"weight_map": {"a": SHARDS[0]}}), "the checkpoint has none"),
    ],
)
def test_shards_that_do_not_fit(file, text, message, tmp_path):
    path = in_shards(write_llama(tmp_path)) / file
    path.unlink() if text is None else path.write_text(text)
    assert message in complaint(llama, tmp_path)


def test_a_checkpoint_that_is_not_there(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    assert "could not be downloaded (ConnectionError). Check" in complaint(resnet, "a/name")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert "Unset HF_HUB_OFFLINE" in complaint(resnet, "a/name")
    assert "neither a folder nor a name" in complaint(resnet, tmp_path / "none")
    assert "lacks config.json, model.safetensors" in complaint(resnet, tmp_path)
    assert "must be timm's 'resnet18'" in complaint(resnet, write_llama(tmp_path))


@pytest.mark.parametrize(
    ("example", "flag", "value"),
    [
        (llama, "--tokens", "-3"),
        (language_model, "--steps", "0"),
        (dit, "--out", "no/such/folder.png"),
    ],
)
def test_a_bad_flag(example, flag, value, capfd):
    with pytest.raises(SystemExit):
        example.main([flag, value])
    error = capfd.readouterr().err.splitlines()[-1]
    assert flag in error
    assert f"but got {value}" in error


def test_a_photo_is_turned_upright_and_scaled_as_the_checkpoint_says(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "photo.png", exif=exif)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": 0, "std": 2}}))
    np.testing.assert_allclose(
        resnet.read_photo(tmp_path / "photo.png", tmp_path), pixels / 510, 1e-6
    )
