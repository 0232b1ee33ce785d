"""How a run ranks and keeps its epochs, by its own config.yaml."""

from pydantic import ValidationError

from raytrain.config.criterion import Criterion
from raytrain.config.train import CheckpointConfig
from raytrain.errors import InputError
from raytrain.nbest.ranking import History
from raytrain.store.folder import RunFolder
from raytrain.store.names import CONFIG


def stored_settings(folder: RunFolder, history: History) -> tuple[list[Criterion], CheckpointConfig]:
    """The run's criteria and retention. The rest of its config, such as its task and data, need not be valid here."""
    values = folder.read_config() if (folder.root / CONFIG).exists() else {}
    try:
        config = CheckpointConfig.model_validate(values.get("checkpoint") or {})
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, ("checkpoint", *fault["loc"])))
        raise InputError(f"{folder.root / CONFIG}: {key}: {fault['msg']}") from None
    data = values.get("data")
    validated = (isinstance(data, dict) and data.get("valid")) or any(line.get("valid") for line in history)
    texts = config.best or ["valid.loss:min" if validated else "train.loss:min"]
    return [Criterion.parse(text) for text in dict.fromkeys(texts)], config
