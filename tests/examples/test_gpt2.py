from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from raytrain import Config, Trainer
from raytrain.display import show_nothing

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2"
WORDS = ["<end>", "a", "b", "c"]


@pytest.mark.skipif(not find_spec("transformers"), reason="needs examples/gpt2/requirements.txt")
def test_the_validation_loss_is_the_mean_over_real_tokens(tmp_path):
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "m")
    sizes = {"vocab_size": 4, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(tmp_path / "m")
    texts = {"train/long": "a b c " * 50, "valid/1": "a b c a b c a", "valid/2": "b", "valid/3": "c c a"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(text)
    overrides = {
        "options.model": str(tmp_path / "m"),
        "output": tmp_path / "run",
        "data.train": tmp_path / "train",
        "data.valid": tmp_path / "valid",
        "data.chunk.length": 8,
        "train.optimizer.lr": 3e-2,
        "train.strategy": "ddp",
        "cluster": {"workers": 0, "device": "cpu"},
        "report": False,
    }
    result = Trainer(Config.load(EXAMPLE / "gpt2.yaml", overrides), show=show_nothing).fit()

    model.eval().load_state_dict(torch.load(result.weights, weights_only=True))
    rows = [torch.tensor([[*map(WORDS.index, text.split()), 0]]) for text in list(texts.values())[1:]]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    assert result.averages["valid.loss.ave_2best"].scores["loss"] == pytest.approx(total / (7 + 1 + 3), rel=1e-5)
    assert result.history[-1]["train"]["loss"] < result.history[0]["train"]["loss"]
