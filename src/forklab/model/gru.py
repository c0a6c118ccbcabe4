"""A stack of GRU layers as a transformers model. Importing this registers it with the Auto classes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput


class GruConfig(PreTrainedConfig):
    model_type = "gru"

    def __init__(
        self, vocab_size: int = 258, hidden_size: int = 128, num_hidden_layers: int = 2, **others: Any
    ) -> None:
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        super().__init__(**{"tie_word_embeddings": False} | others)


class GruBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, states: Tensor) -> Tensor:
        # cuDNN has no backward pass in eval mode, and a GRU without dropout is the same in both.
        return self.gru.train()(states)[0]


class _Gru(PreTrainedModel):
    config_class = GruConfig
    base_model_prefix = "model"

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Uses PyTorch's defaults, since embeddings as small as a transformer's barely move the gates."""
        bound = self.config.hidden_size**-0.5
        for weight in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                initialization.normal_(weight)
            else:
                initialization.uniform_(weight, -bound, bound)


class GruModel(_Gru):
    def __init__(self, config: GruConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GruBlock(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, input_ids: Tensor, **_unused: Any) -> BaseModelOutput:
        """Takes no mask: pad on the right, where padding cannot reach a real token."""
        states = self.embed_tokens(input_ids)
        for layer in self.layers:
            states = layer(states)
        return BaseModelOutput(states)


class GruForCausalLM(_Gru, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: GruConfig) -> None:
        super().__init__(config)
        self.model = GruModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Any = None, **_unused: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids)[0]))

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        """There is no cache, so each step reads the whole sequence again."""
        return {"input_ids": input_ids}


AutoConfig.register(GruConfig.model_type, GruConfig)
AutoModelForCausalLM.register(GruConfig, GruForCausalLM)
